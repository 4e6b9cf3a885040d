"""Time Braze's passes on graphs of several sizes, to show that they are linear.

Each graph is a stack of layers that normalise, multiply, activate and add. Nothing runs, so no GPU is needed. The time
is this thread's CPU time, from the importer to the host program, and includes verification.
"""

import argparse
import time
from typing import Any

from braze.tools.errors import positive


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("ops", nargs="*", type=positive, default=[1000, 10000], help="ATen ops in each graph")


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
    return argparse.Namespace(graph=graph)


def _seconds(ops: int) -> float:
    from braze.frontend.compiled import CompiledGraph
    from braze.frontend.progress import without_collection
    from braze.runtime.options import Options

    graph = _graph(ops)
    start = time.thread_time()
    with without_collection():
        CompiledGraph("inference", graph, Options(), ()).build()
    return time.thread_time() - start


def run(args: argparse.Namespace) -> int:
    import torch

    torch.compiler.config.force_disable_caches = True
    _seconds(10)
    times = [_seconds(ops) for ops in args.ops]
    print(f"{'ops':>8}  {'seconds':>8}  {'ratio':>6}")
    for ops, seconds in zip(args.ops, times, strict=True):
        print(f"{ops:>8,}  {seconds:>8.2f}  {seconds / times[0]:>6.1f}")
    return 0
