"""A kind of attention that SDPA cannot express, in plain PyTorch: its launches, its time and its memory.

Each query subtracts one softmax from another, over capped scores in a sliding window. Without a GPU the kernel runs on
the simulator, at a small size, and is not timed.
"""

import argparse
from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils.benchmark import Timer

import braze


def attend(q: Tensor, k: Tensor, v: Tensor, balance: Tensor) -> Tensor:
    at = torch.arange(q.shape[2], device=q.device)
    age = at[:, None] - at
    scores = 30 * torch.tanh(q @ k.mT * q.shape[-1] ** -0.5 / 30)
    weights = scores.masked_fill((age < 0) | (age >= q.shape[2] // 4), -torch.inf).softmax(-1)
    signal, noise = weights.chunk(2, dim=1)
    return (signal - balance * noise) @ v


def measured(f: Callable[..., Tensor], *args: Tensor) -> str:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    f(*args)
    mib = (torch.cuda.max_memory_allocated() - before) / 2**20
    seconds = Timer("f(*args)", globals={"f": f, "args": args}).blocked_autorange().median
    return f"{1e6 * seconds:8.0f} us {mib:6.0f} MiB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    on_gpu = (device := parser.parse_args().device) != "cpu"
    heads, length = (16, 4096) if on_gpu else (2, 256)
    q, k, v = (torch.randn(1, n * heads, length, 64, device=device, dtype=torch.bfloat16) for n in (2, 2, 1))
    args = q, k, v, torch.rand(heads, 1, 1, device=device, dtype=torch.bfloat16)
    fused = torch.compile(attend, backend="braze", options={"simulate": None if on_gpu else "sm_90"})
    with braze.explain() as report:
        difference = (fused(*args) - attend(*args)).abs().max()
    (graph,) = report.graphs
    print(f"launches: {graph.launches}, library calls: {len(graph.library_calls)}, off eager by {difference:.2g}")
    if on_gpu:
        print(f"eager {measured(attend, *args)}\nbraze {measured(fused, *args)}")


if __name__ == "__main__":
    main()
