"""Fine-tunes a pretrained model on a text file, in eager and with Braze, and compares the losses.

python examples/finetune.py README.md --steps 50
python examples/finetune.py README.md --lora 8 --checkpoint
torchrun --nproc-per-node 2 examples/finetune.py README.md --parallel fsdp
"""

import argparse
import os
from pathlib import Path

import torch
import torch._dynamo
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM, AutoTokenizer

PARALLEL = {"ddp": DistributedDataParallel, "fsdp": fully_shard}

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("text", type=Path, help="the file to learn")
parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on Hugging Face, or a folder")
parser.add_argument("--steps", type=int, default=50)
parser.add_argument("--length", type=int, default=64, help="tokens in a step")
parser.add_argument("--parallel", choices=PARALLEL, help="share the work among the processes of torchrun")
parser.add_argument("--lora", type=int, metavar="RANK", help="train only adapters of attention's projections")
parser.add_argument("--checkpoint", action="store_true", help="compute each layer again in the backward pass")
args = parser.parse_args()

device, rank, ranks = "cuda" if torch.cuda.is_available() else "cpu", 0, 1
if args.parallel:
    if "LOCAL_RANK" not in os.environ:
        parser.error("--parallel needs torchrun")
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group()
    rank, ranks = dist.get_rank(), dist.get_world_size()
text = args.text.read_text(encoding="utf-8-sig")
tokens = AutoTokenizer.from_pretrained(args.model)(text, return_tensors="pt", verbose=False).input_ids
if tokens.shape[1] < args.length:
    raise SystemExit(f"{args.text} has fewer than {args.length} tokens")
batches = tokens.to(device).unfold(1, args.length, args.length).unbind(1)


class Adapted(torch.nn.Module):
    """A frozen projection, plus a trained one of low rank."""

    def __init__(self, base: torch.nn.Module) -> None:
        super().__init__()
        # GPT-2's projections hold their weights transposed.
        inputs, outputs = (base.weight.T if isinstance(base, torch.nn.Linear) else base.weight).shape
        self.base = base
        self.down = torch.nn.Parameter(base.weight.new_empty(inputs, args.lora).normal_(std=inputs**-0.5))
        self.up = torch.nn.Parameter(base.weight.new_zeros(args.lora, outputs))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.base(x) + x @ self.down @ self.up


def add_adapters(model: torch.nn.Module) -> None:
    torch.manual_seed(0)
    model.requires_grad_(False)
    for name, module in list(model.named_modules()):
        if name.endswith(("q_proj", "v_proj", "c_attn")):
            model.set_submodule(name, Adapted(module))


def add_checkpoints(model: torch.nn.Module) -> None:
    model.gradient_checkpointing_enable()
    # Without the next two lines, graph breaks leave every layer to eager.
    model.disable_input_require_grads()
    torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint = True
    # Only a model in training mode takes checkpoints.
    for module in model.train().modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0


def train(compiled: bool) -> list[float]:
    # The model loads with dropout off, which lets the two runs be compared.
    model = AutoModelForCausalLM.from_pretrained(args.model, use_cache=False).to(device)
    if args.lora:
        add_adapters(model)
    if args.checkpoint:
        add_checkpoints(model)
    if args.parallel:
        model = PARALLEL[args.parallel](model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3 if args.lora else 5e-5)
    forward = torch.compile(model, backend="braze") if compiled else model
    losses = []
    for step in range(args.steps):
        ids = batches[(step * ranks + rank) % len(batches)]
        loss = forward(input_ids=ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


runs = train(compiled=False), train(compiled=True)
if rank == 0:
    print("step    eager    braze")
    for step, (eager, braze) in enumerate(zip(*runs, strict=True)):
        print(f"{step:4} {eager:8.4f} {braze:8.4f}")
if args.parallel:
    dist.destroy_process_group()
# Rounding moves the two runs apart as they train, so only the first steps can be held to agree.
torch.testing.assert_close(runs[1][:10], runs[0][:10], rtol=0.02, atol=0.02)
