"""Time Braze's passes on graphs of several sizes, to show that they are linear.

Each graph is a stack of layers that normalise, multiply, activate and add. Nothing runs, so no GPU is needed. The time
is this thread's CPU time, from the importer to the host program, and includes verification.

--shapes instead times the whole first call of programs that grow in one way, at two sizes: the pieces of a
concatenation, the tensors of a norm, the length of a chain, the rank. That time is the CPU's, torch's tracing and ptxas
included. The kernels are for this CPU, or with BRAZE_OPTIONS=simulate=sm_90 for a GPU.
"""

import argparse
import functools
import os
import tempfile
import time
from collections.abc import Callable
from typing import Any

from braze.tools.errors import positive


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("ops", nargs="*", type=positive, default=[1000, 10000], help="ATen ops in each graph")
    parser.add_argument("--shapes", action="store_true", help="time programs that grow in one way each")


def _graph(ops: int) -> Any:
    """One traced layer, copied: tracing them all would take far longer than the passes."""
    import torch
    from torch.fx.experimental.proxy_tensor import make_fx

    def layer(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
        y = x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt()
        y = (y @ weight + bias).softmax(-1)
        return x + y.tanh()

    traced = make_fx(layer, tracing_mode="fake")(torch.empty(512, 256), torch.empty(256, 256), torch.empty(256)).graph
    first, *parameters = traced.find_nodes(op="placeholder")
    layers = max(1, ops // sum(node.op == "call_function" for node in traced.nodes))
    graph = torch.fx.Graph()
    x: Any = graph.node_copy(first)
    for own in [{node: graph.node_copy(node) for node in parameters} for _ in range(layers)]:
        x = graph.graph_copy(traced, {first: x, **own})
    graph.output([x])
    return argparse.Namespace(graph=graph, meta={})


def _seconds(ops: int) -> float:
    from braze.frontend.compiled import CompiledGraph
    from braze.frontend.progress import without_collection
    from braze.runtime.options import Options

    graph = _graph(ops)
    start = time.thread_time()
    with without_collection():
        CompiledGraph("inference", graph, Options(), ()).build()
    return time.thread_time() - start


def _shapes() -> dict[str, tuple[int, int, Callable[[int], tuple[Any, ...]]]]:
    """Two sizes of each, and what gives the function and its arguments at a size."""
    import torch

    def pieces(count: int) -> list[torch.Tensor]:
        return [torch.randn(2 + at) for at in range(count)]

    def chain(step: Callable[[Any], Any]) -> Callable[[int], tuple[Any, ...]]:
        return lambda n: (lambda x: functools.reduce(lambda y, _: step(y), range(n), x), torch.rand(1000))

    def split(x: torch.Tensor, like: list[torch.Tensor]) -> list[torch.Tensor]:
        return [a * b for a, b in zip(x.split([y.shape[0] for y in like]), like, strict=True)]

    def reduction(rank: int) -> tuple[Any, ...]:
        weights = torch.randn([2 - dim % 2 for dim in range(rank)])
        return lambda x, w: (x * w).sum(list(range(0, rank, 2))), torch.randn([2] * rank), weights

    return {
        "cat, symbolic": (10, 60, lambda n: (lambda xs: torch.cat(xs) * 2, pieces(n))),
        "split, symbolic": (8, 48, lambda n: (split, torch.cat(pieces(n)), pieces(n))),
        "stack": (30, 300, lambda n: (lambda xs: torch.stack(xs) * 2, [torch.randn(7) for _ in range(n)])),
        "norm": (150, 1200, lambda n: (torch.nn.utils.get_total_norm, [torch.randn(16) for _ in range(n)])),
        "chain of sin": (24, 240, chain(torch.sin)),
        "chain of erf": (24, 240, chain(torch.erf)),
        "rank": (5, 20, reduction),
    }


def _first_call(function: Callable[..., Any], *arguments: Any, dynamic: bool) -> float:
    import torch

    torch.compiler.reset()
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(BRAZE_CACHE_DIR=f"{folder}/braze", TORCHINDUCTOR_CACHE_DIR=f"{folder}/torch")
        start = sum(os.times()[:4])
        torch.compile(function, backend="braze", fullgraph=True, dynamic=dynamic)(*arguments)
        return sum(os.times()[:4]) - start


def _run_shapes() -> None:
    print(f"{'program':<16}  {'sizes':>10}  {'seconds':>12}  {'size ratio':>10}  {'time ratio':>10}")
    for name, (small, large, make) in _shapes().items():
        _, short, long = (_first_call(*make(size), dynamic="symbolic" in name) for size in (2, small, large))
        times = f"{short:>5.2f} {long:>6.2f}  {large / small:>10.1f}  {long / short:>10.1f}"
        print(f"{name:<16}  {small:>4} {large:>5}  {times}", flush=True)


def run(args: argparse.Namespace) -> int:
    import torch

    if args.shapes:
        _run_shapes()
        return 0
    with torch.compiler.config.patch(force_disable_caches=True):  # type: ignore[attr-defined]
        _seconds(10)
        times = [_seconds(ops) for ops in args.ops]
    print(f"{'ops':>8}  {'seconds':>8}  {'ratio':>6}")
    for ops, seconds in zip(args.ops, times, strict=True):
        print(f"{ops:>8,}  {seconds:>8.2f}  {seconds / times[0]:>6.1f}")
    return 0
