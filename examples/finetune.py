"""Fine-tunes a pretrained model on a text file, in eager and with Braze, and prints both losses.

python examples/finetune.py README.md --steps 50
torchrun --nproc-per-node 2 examples/finetune.py README.md --parallel fsdp
"""

import argparse
import os
from pathlib import Path

import torch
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
args = parser.parse_args()

device, rank, ranks = "cuda" if torch.cuda.is_available() else "cpu", 0, 1
if args.parallel:
    if "LOCAL_RANK" not in os.environ:
        parser.error("--parallel needs torchrun")
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group()
    rank, ranks = dist.get_rank(), dist.get_world_size()
tokens = AutoTokenizer.from_pretrained(args.model)(args.text.read_text(), return_tensors="pt", verbose=False).input_ids
if tokens.shape[1] < args.length:
    raise SystemExit(f"{args.text} has fewer than {args.length} tokens")
batches = tokens.to(device).unfold(1, args.length, args.length).unbind(1)


def train(compiled: bool) -> list[float]:
    # The model loads with dropout off, which lets the two runs be compared.
    model = AutoModelForCausalLM.from_pretrained(args.model, use_cache=False).to(device)
    if args.parallel:
        model = PARALLEL[args.parallel](model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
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
