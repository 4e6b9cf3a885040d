"""Three programs over products of many shapes, to find cliffs where generated kernels give way to the library."""

import functools
import itertools

import torch
import torch.nn.functional as F

from braze.tools.bench.work import Work, Workloads, labels, randn, weight

# Rows, depth and columns.
SHAPES = (
    *((rows, 4096, 4096) for rows in (1, 2, 4, 8, 16, 32, 64, 128, 256, 1024, 4096)),
    *((4096, depth, 4096) for depth in (3, 8, 16, 32, 64, 128, 256, 512, 1024, 16384)),
    *((8, depth, 4096) for depth in (3, 64, 1000, 16384)),
    *((1, 16384, 256), (48, 16384, 256), (512, 512, 512), (4096, 64, 64), (4096, 4096, 16)),
)


def linear_gelu(rows: int, depth: int, columns: int) -> Work:
    args = randn(rows, depth), weight(columns, depth), randn(columns)
    return Work(lambda x, w, b: F.gelu(F.linear(x, w, b)), args, dynamic=False, streaming=False)


def int8_weights(rows: int, depth: int, columns: int) -> Work:
    args = randn(rows, depth), (labels(255, columns, depth) - 127).to(torch.int8), randn(columns)
    return Work(lambda x, w, scale: F.linear(x, w.to(x.dtype)) * scale, args, dynamic=False, streaming=False)


def row_amax(rows: int, depth: int, columns: int) -> Work:
    args = randn(rows, depth), weight(columns, depth)
    return Work(lambda x, w: F.linear(x, w).amax(1), args, dynamic=False, streaming=False)


workload = Workloads(
    (f"{program.__name__}_{'x'.join(map(str, shape))}", functools.partial(program, *shape))
    for program, shape in itertools.product((linear_gelu, int8_weights, row_amax), SHAPES)
)
