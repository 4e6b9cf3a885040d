"""Save a compiled model in one process, and serve it in another, where Triton cannot be imported.

python examples/serve.py save FOLDER
python examples/serve.py serve FOLDER
"""

import argparse
import sys
import time
from pathlib import Path

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("step", choices=["save", "serve"])
parser.add_argument("folder", type=Path)
args = parser.parse_args()
if args.step == "serve":
    sys.modules["triton"] = None  # From here on, `import triton` raises.

import torch  # noqa: E402
import torch._dynamo  # noqa: E402
from torch import nn  # noqa: E402

torch.set_grad_enabled(False)
device = "cuda" if torch.cuda.is_available() else "cpu"
model = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.LayerNorm(256), nn.Linear(256, 10)).to(device)


def classify(model: nn.Module, batch: torch.Tensor) -> torch.Tensor:
    return model(batch).softmax(-1)


if args.step == "save":
    torch._dynamo.config.enable_aot_compile = True  # Needed on torch 2.11.
    example, *batches = (torch.randn(rows, 64, device=device) for rows in (8, 8, 32, 100))
    torch._dynamo.mark_dynamic(example, 0)
    program = torch.compile(classify, backend="braze", fullgraph=True).aot_compile(((model, example), {}))
    # The file holds the kernels for every size that has been run.
    answers = [program(model, batch) for batch in batches]
    args.folder.mkdir(parents=True, exist_ok=True)
    program.save_compiled_function(str(args.folder / "program.bin"))
    torch.save((model.state_dict(), batches, answers), args.folder / "data.pt")
    print(f"Saved {(args.folder / 'program.bin').stat().st_size:,} bytes.")
else:
    weights, batches, answers = torch.load(args.folder / "data.pt")
    model.load_state_dict(weights)
    start = time.perf_counter()
    with (args.folder / "program.bin").open("rb") as file:
        program = torch.compiler.load_compiled_function(file)
    if not all(torch.equal(program(model, batch), answer) for batch, answer in zip(batches, answers, strict=True)):
        raise SystemExit("the answers differ from those of the process that saved")
    print(f"Loaded, and answered {len(batches)} batches with the same bits, in {time.perf_counter() - start:.2f} s.")
