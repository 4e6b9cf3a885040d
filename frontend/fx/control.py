"""`cond`, `while_loop`, `scan` and regions: each body is compiled as a graph, and the host chooses what to run."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Node

from braze.frontend.fx.chunk_loop import run_in_chunks

Body = Callable[[list[Any]], list[Any]]

REGION = torch.ops.higher_order.invoke_subgraph


def region(body: Body, name: str, *operands: Any) -> list[Any]:
    return body(list(operands))


def cond(predicate: Any, if_true: Body, if_false: Body, operands: Sequence[Any]) -> list[Any]:
    return (if_true if predicate else if_false)(list(operands))


def while_loop(goes_on: Body, step: Body, start: Sequence[Any], fixed: Sequence[Any]) -> list[Any]:
    state = first = list(start)
    while goes_on([*state, *fixed])[0]:
        state = step([*state, *fixed])
    # The results are new tensors, even after no step.
    return [x.clone() if isinstance(x, torch.Tensor) else x for x in state] if state is first else state


def scan(step: Body, start: Sequence[Any], xs: Sequence[torch.Tensor], fixed: Sequence[Any]) -> list[Any]:
    trips = [list(start)]
    for slices in zip(*xs, strict=True):
        # The step was traced on copies.
        trips.append(step([*trips[-1][: len(start)], *map(torch.clone, slices), *fixed]))
    columns = list(zip(*trips[1:], strict=True))[len(start) :]
    return [*trips[-1][: len(start)], *(None if ys[0] is None else torch.stack(ys) for ys in columns)]


RUNNERS: dict[Any, Callable[..., list[Any]]] = {
    torch.ops.higher_order.cond: cond,
    torch.ops.higher_order.while_loop: while_loop,
    torch.ops.higher_order.scan: scan,
    REGION: region,
    run_in_chunks: run_in_chunks,
}


def is_body(node: Node) -> bool:
    """Of a node that holds a subgraph."""
    return all(user.target in RUNNERS for user in node.users)
