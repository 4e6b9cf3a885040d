"""Random programs on random layouts, dtypes and sizes, to find the cliffs that no fixed list has.

A program is some elementwise work, one core along some axes, and more elementwise work. Its name says which.
"""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from braze.tools.bench.work import BF16, F32, Work, Workloads, randn

Dims = tuple[int, ...]

DTYPES = {"fp32": F32, "bf16": BF16, "fp16": torch.float16}
# The input's elements lie between these powers of two.
LEAST_BITS, MOST_BITS = 16, 26
EXTENTS = (2, 3, 4, 7, 8, 12, 16, 24, 32, 48, 49, 64, 80, 96, 100, 128, 197, 256, 320, 384, 512, 768, 1000, 1024, 4096)
WIDTHS = (4, 16, 32, 64, 128, 256, 1024)

# Each takes the value so far, and an operand that broadcasts to the input.
BEFORE: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "add": lambda x, y: x + y,
    "mul": lambda x, y: x * y,
    "gate": lambda x, y: F.silu(x) * y,
    "mask": lambda x, y: torch.where(y > -1, x, 0),
    "distance": lambda x, y: (x - y).square(),
}
AFTER: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "gelu": F.gelu,
    "sigmoid": torch.sigmoid,
    "dense": lambda x: (x * 2).contiguous(),
}
# Along any axes.
REDUCTIONS: dict[str, Callable[[Tensor, Dims], Tensor]] = {
    "sum": lambda x, dims: x.sum(dims),
    "amax": lambda x, dims: x.amax(dims),
    "var": lambda x, dims: x.var(dims),
    "logsumexp": lambda x, dims: x.logsumexp(dims),
    "center": lambda x, dims: x - x.mean(dims, keepdim=True),
    "standardise": lambda x, dims: (x - x.mean(dims, keepdim=True)) / (x.std(dims, keepdim=True) + 1e-3),
    "rms": lambda x, dims: x * (x.square().mean(dims, keepdim=True) + 1e-3).rsqrt(),
    "absmax": lambda x, dims: x / (x.abs().amax(dims, keepdim=True) + 1e-3),
    "none": lambda x, dims: x.cos(),
}
ALONG_ONE: dict[str, Callable[[Tensor, Dims], Tensor]] = {
    "softmax": lambda x, dims: x.softmax(dims[0]),
    "logsoftmax": lambda x, dims: x.log_softmax(dims[0]),
    "max": lambda x, dims: x.max(dims[0]).values,
    "cumsum": lambda x, dims: x.cumsum(dims[0]),
    "difference": lambda x, dims: x.diff(dim=dims[0]),
    "cat": lambda x, dims: torch.cat((x, -x), dims[0]),
}
CORES = REDUCTIONS | ALONG_ONE


@dataclass(frozen=True)
class Drawn:
    dtype: str
    shape: Dims
    # The axes in memory, from the slowest. With `sliced`, the fastest is a part of a longer one.
    order: Dims
    sliced: bool
    before: str | None
    # The axes along which the second operand varies.
    varying: Dims
    # The columns of a matrix that multiplies the last axis, before the core.
    width: int | None
    core: str
    dims: Dims
    after: str | None
    train: bool

    @property
    def name(self) -> str:
        def digits(axes: Dims) -> str:
            return "".join(map(str, axes))

        work = (
            self.before and self.before + digits(self.varying),
            self.width and f"mm{self.width}",
            self.core + digits(self.dims),
            self.after,
        )
        layout = (self.order != tuple(sorted(self.order)) and f"order{digits(self.order)}", self.sliced and "sliced")
        words = (*work, self.dtype, "x".join(map(str, self.shape)), *layout, self.train and "train")
        return "_".join(str(word) for word in words if word)

    def _input(self) -> Tensor:
        *slower, fastest = (self.shape[axis] for axis in self.order)
        whole = randn(*slower, fastest * (1 + self.sliced), dtype=DTYPES[self.dtype])
        return whole[..., -fastest:].permute([self.order.index(axis) for axis in range(len(self.shape))])

    def work(self) -> Work:
        dtype, depth = DTYPES[self.dtype], self.shape[-1]
        args = {"x": self._input()}
        if self.before:
            args["y"] = randn(*(n if axis in self.varying else 1 for axis, n in enumerate(self.shape)), dtype=dtype)
        if self.width:
            args["w"] = randn(depth, self.width, dtype=dtype) * depth**-0.5
        before, core, after = BEFORE.get(self.before or ""), CORES[self.core], AFTER.get(self.after or "")
        dims, multiplies = self.dims, bool(self.width)

        def f(x: Tensor, *others: Tensor) -> Tensor:
            x = before(x, others[0]) if before else x
            x = core(x @ others[-1] if multiplies else x, dims)
            return after(x) if after else x

        return Work(f, tuple(t.requires_grad_(self.train) for t in args.values()), train=self.train, dynamic=False)


def _shape(rng: random.Random) -> Dims:
    """Usual extents, and one that makes up the size."""
    elements = 2 ** rng.uniform(LEAST_BITS, MOST_BITS)
    while True:
        extents = rng.choices(EXTENTS, k=rng.choice((1, 1, 2, 2, 3)))
        if (rest := int(elements / math.prod(extents))) >= 2:
            break
    extents.append(rng.choice((rest, 1 << rest.bit_length() - 1)))
    rng.shuffle(extents)
    return tuple(extents)


def draw(rng: random.Random) -> Drawn:
    def sometimes(chance: float) -> bool:
        return rng.random() < chance

    def some_axes(count: int) -> Dims:
        return tuple(sorted(rng.sample(axes, count)))

    shape, core = _shape(rng), rng.choice(list(CORES))
    axes = range(len(shape))
    widths = [width for width in WIDTHS if math.prod(shape[:-1]) * width <= 1 << MOST_BITS]
    return Drawn(
        dtype=rng.choice(("fp32", "fp32", "bf16", "bf16", "fp16")),
        shape=shape,
        order=tuple(rng.sample(axes, len(axes)) if sometimes(0.3) else axes),
        sliced=sometimes(0.1),
        before=rng.choice(list(BEFORE)) if sometimes(0.6) else None,
        varying=some_axes(rng.randint(1, len(axes))),
        width=rng.choice(widths) if widths and shape[-1] <= max(EXTENTS) and sometimes(0.2) else None,
        core=core,
        dims=some_axes(1 if core in ALONG_ONE else rng.randint(1, len(axes) - 1)),
        after=rng.choice(list(AFTER)) if sometimes(0.4) else None,
        train=sometimes(0.3),
    )


def drawn_workloads(seed: int, count: int) -> Workloads:
    """A longer list from the same seed begins with a shorter one."""
    programs = map(draw, [random.Random(seed)] * count)
    return Workloads((f"{at}_{program.name}", program.work) for at, program in enumerate(programs))
