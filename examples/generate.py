"""Generates text with a pretrained model, and prints tokens per second beside eager's.

python examples/generate.py "The three laws of robotics are"
python examples/generate.py --temperature 0.8 --top-k 50 --top-p 0.9
"""

import argparse
import inspect
import time
from collections.abc import Callable

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, StaticCache

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("prompt", nargs="?", default="A compiler is a program that")
parser.add_argument(
    "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on Hugging Face, or a folder"
)
parser.add_argument("--tokens", type=int, default=64)
parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16", "float16"])
parser.add_argument("--temperature", type=float, default=0.0, help="0 takes the likeliest token")
parser.add_argument("--top-k", type=int, default=50)
parser.add_argument("--top-p", type=float, default=1.0)
args = parser.parse_args()
if args.tokens < 2 or args.temperature < 0 or args.top_k < 1 or not 0 < args.top_p <= 1:
    parser.error("needs at least 2 tokens, a temperature of 0 or more, a top-k of 1 or more, and a top-p in (0, 1]")

device = "cuda" if torch.cuda.is_available() else "cpu"
tokenizer = AutoTokenizer.from_pretrained(args.model)
model = AutoModelForCausalLM.from_pretrained(args.model, dtype=args.dtype).to(device)
prompt = tokenizer(args.prompt, return_tensors="pt").input_ids.to(device)
cache = StaticCache(model.config, max_cache_len=prompt.shape[1] + args.tokens)
# transformers has renamed this argument.
given = {"cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values": cache}


def step(tokens: Tensor) -> Tensor:
    """The next token. It stays on the device, so the host never waits for it."""
    logits = model(input_ids=tokens, **given).logits[:, -1].float()
    if not args.temperature:
        return logits.argmax(-1, keepdim=True)
    best, candidates = (logits / args.temperature).topk(min(args.top_k, logits.shape[-1]))
    shares = best.softmax(-1)
    shares = shares.masked_fill(shares.cumsum(-1) - shares >= args.top_p, 0)
    return candidates.gather(-1, torch.multinomial(shares, 1))


@torch.no_grad()
def generate(label: str, decode: Callable[[Tensor], Tensor]) -> list[int]:
    cache.reset()
    tokens = [step(prompt)]
    if device == "cuda":
        torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(args.tokens - 1):
        tokens.append(decode(tokens[-1]))
    found = torch.cat(tokens, -1)[0].tolist()
    print(f"{label}: {(args.tokens - 1) / (time.perf_counter() - start):.1f} tokens/s")
    return found


expected = generate("eager", step)
compiled = torch.compile(step, backend="braze", mode="reduce-overhead")
generate("braze, with its compile", compiled)
found = generate("braze", compiled)
print(args.prompt + tokenizer.decode(found))
if not args.temperature:
    print("The tokens equal eager's." if found == expected else "The tokens differ from eager's.")
    # In 16 bits, near ties fall either way.
    raise SystemExit(found != expected and args.dtype == "float32")
