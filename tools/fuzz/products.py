"""Templates round matrix products, and the sizes and operands that they take."""

import random
from collections.abc import Callable, Sequence

import torch

from braze.tools.fuzz import templates
from braze.tools.fuzz.templates import each, lines

DTYPES = (torch.bfloat16,) * 3 + (torch.float16,) * 2 + (torch.float32,) * 3 + (torch.float64,)
CHOICES = ("fused",) * 6 + ("auto",) * 3 + ("library",)

# `weights` is stored as a linear layer's is, and `matrix` the other way round. `second` is another such weight.
PLAIN = lines("""
    {x} @ {matrix} ; F.linear({x}, {weights}) ; F.linear({x}, {weights}, {bias}) ; {x} @ {keys}.mT ; {x} @ {x}.mT
    {x}.mT @ {x} ; {x}.mT @ {same} ; {weights} @ {x}.mT ; {x} @ {x} ; {x} @ {last} ; {x}.flatten() @ {same}.flatten()
    torch.addmm({bias}, {x}, {matrix}, beta={whole}, alpha={s}) ; torch.addmm({x}, {x}, {square})
    torch.baddbmm({bias}, {x}, {keys}.mT, beta={whole}, alpha={s}) ; torch.addmv({x}[:, 0], {x}, {last}, beta={s})
    torch.einsum('...ik,...jk->...ji', {x}, {keys}) ; torch.einsum('...k,enk->...en', {x}, {experts})
    torch.einsum('...k,nk->...n', {x}, {weights}) ; torch.cdist({x}, {keys}, compute_mode='use_mm_for_euclid_dist')
    {x} @ {last}[:, None].expand(-1, {width}) ; {x}[..., 1::2] @ {matrix}[1::2] ; {x}[..., :1] @ {matrix}[:1]
    {x}[..., :-1] @ {weights}.flip(1)[:, 1:].T ; {x} @ {x}.new_ones({x}.shape[-1], {width})
""")

# What lies past the end of the depth must add nothing, though these make something of a zero.
COMPUTED = [
    *each("{x}.@().matmul({matrix}.cos())", "sigmoid relu neg reciprocal"),
    *lines("""
        ({x} + {last}) @ ({matrix} * {bias}) ; {x}.softmax(-1) @ {matrix} ; {x} @ {matrix}.softmax({bit})
        F.linear(F.rms_norm({x}, {x}.shape[-1:], {last}), {weights}) ; F.normalize({x}, dim=-1) @ {keys}.mT
        F.pad({x}, (1, 2), value=2) @ F.pad({matrix}, (0, 0, 3, 0), value=1) ; {x}.tril({whole}) @ {matrix}
        F.linear({x}, torch.cat([{weights}, {second}])) ; torch.cat([{x}, {same}], -1) @ {matrix}.repeat(2, 1)
        {x}.to({floating}) @ {matrix}.to({floating}) ; {x}.masked_fill({m}, 1) @ {matrix}
    """),
]

# An index is taken modulo the size that it runs over, which a resize may change. On a GPU, a bad one ends the process.
GATHERED = lines("""
    F.linear({x}, {weights}[{picks} % {weights}.shape[0]]) ; {x}[{before}{index}] @ {matrix}
    F.linear({x}, {experts}[{picks}[:1] % {experts}.shape[0]][0]) ; {x} @ {matrix}[{depths} % {matrix}.shape[0]]
    torch.einsum('...k,enk->...en', {x}, {experts}[{picks}[:2] % {experts}.shape[0]])
    F.linear({x}, {last}[{unsigned}.long() % {last}.shape[0]])
""")

QUANTISED = lines("""
    F.linear({x}, {signed}.to({x}.dtype)) * {bias} ; F.linear({x}, ({unsigned}.to({x}.dtype) - 128) * {bias}[:, None])
    {x} @ {signed}.T.contiguous().to({x}.dtype) ; F.linear({x}, ({signed} >> {small} & 7).to({x}.dtype))
    F.linear({x}, ({signed} >> 4).to({x}.dtype), {bias}) ; F.linear({x}, ({unsigned} >> {small}).to({x}.dtype))
    F.linear({x}, torch.stack([{packed} & 15, {packed} >> 4], -1).flatten(1).to({x}.dtype) - 8)
    F.linear({x}, torch.cat([{packed} >> 4, {packed} & 15], -1).to({x}.dtype) * {last})
    F.linear({x}, ({signed}.unflatten(1, (-1, 4)).to({x}.dtype) * {weights}[:, ::4, None]).flatten(1))
    torch._int_mm({x}.nan_to_num().clamp(-9, 9).to(torch.int8).contiguous(), {signed}.contiguous().T)
""")

_SCORES = ("({x} @ {keys}.mT)", "F.linear({x}, {weights}, {bias})")
REDUCED = [
    code.replace("$", scores)
    for scores in _SCORES
    for code in lines("""
        $.amax(-1) ; $.float().sum(-2) ; $.argmin(-1) ; ({bias} - 2 * $).min(-1)[{bit}] ; $.float().logsumexp(-1)
        $.tanh().sum() ; $.amax(-1).float().sum(-1) ; $.var(-1) ; (lambda s: s.amax(-1).sum() + s.amin(-2).sum())($)
        (lambda s: s.sum(-1, True) * s.relu().mean(-2, True).sum())($) ; $.diagonal(0, -1, -2) ; $[..., ::3].sum(-1)
        F.cross_entropy($.flatten(0, -2).float(), {targets} % {weights}.shape[0], reduction={reduction})
        $.topk(3)[{bit}] ; $.tanh().mean() ; (lambda s: (s * F.linear({x}, {second}).softmax(-1)).sum())($)
        (lambda s: (s - s.amax(-1, True)).softmax(-1)[torch.arange(len(s)), {targets} % s.shape[1]])($.flatten(0, -2))
    """)
]

CHAINS = lines("""
    F.linear({x}, {weights}).relu() @ {second} ; {x} + F.linear({x}, {weights}) @ {second} ; {x} @ {square} @ {square}
    F.silu(F.linear({x}, {weights})) * F.linear({x}, {second}) ; F.linear({x}, {weights}) + {same} @ {matrix}
    ({x} @ {keys}.mT).softmax(-1) @ {keys} ; ({x} @ {keys}.mT).sigmoid() @ {keys} ; {x} @ ({keys}.mT @ {keys})
    ({x} @ {keys}.mT).tril().mT @ {same} ; F.layer_norm({x} @ {square}, {x}.shape[-1:]) @ {matrix}
    (lambda s: s @ s.mT)({x} @ {matrix}) ; (lambda s: (s.roll(1, -1) - s).tanh() @ {weights})({x} @ {matrix})
""")

UPDATES = lines("""
    {x}.copy_({x} @ {square}) ; {x}.add_({x} @ {square}) ; {x}.copy_(torch.addmm({x}, {same}, {square}, beta={s}))
    {x}.copy_({x} @ {x}) ; {x}.sub_(({x} @ {matrix}).amax(-1, True)) ; {x}[..., :1] = ({x} @ {last})[..., None]
""")

FAMILIES = (
    (PLAIN, 6),
    (COMPUTED, 3),
    (GATHERED, 2),
    (QUANTISED, 3),
    (REDUCED, 4),
    (CHAINS, 4),
    (UPDATES, 1),
    (templates.ARITHMETIC, 3),
    (templates.REDUCTIONS, 3),
    (templates.VIEWS, 2),
    (templates.UPDATES, 1),
    (templates.ASSEMBLY + templates.INDEXING + templates.SCANS, 1),
)


def side(rng: random.Random, most: int) -> int:
    """Mostly enough for tensor cores, and often one off a whole number of tiles."""
    if rng.random() < 0.25 or most < 16:
        return min(rng.choice((1, 1, 2, 3, 3, 4, 4, 8, 9) * 4 + (0,)), max(most, 1))
    tile = 1 << rng.randint(4, min(most.bit_length() - 1, rng.choice((6, 8, 20))))
    return rng.choice((tile, tile, tile - 1, tile + 1, tile + 8, rng.randint(tile // 2, tile)))


def shape(rng: random.Random, elements: int) -> list[int]:
    batch = rng.choice(([], [], [], [], [1], [2], [3], [2, 3], [37]))
    most = elements // max([1, *batch])
    depth = side(rng, most // 8)
    return [*batch, depth if depth * depth <= most and rng.random() < 0.15 else side(rng, most // max(depth, 8)), depth]


def operands(
    x: Sequence[int], dtype: torch.dtype, width: int, like: Callable[[Sequence[int], torch.dtype], str]
) -> dict[str, Callable[[], object]]:
    """Those that a main operand of the shape `x` can be multiplied by. `like` finds or declares one."""
    return {
        "width": lambda: width,
        "matrix": lambda: like([x[-1], width], dtype),
        "weights": lambda: like([width, x[-1]], dtype),
        "second": lambda: like([width, x[-1]], dtype),
        "square": lambda: like([x[-1], x[-1]], dtype),
        "keys": lambda: like([*x[:-2], width, x[-1]], dtype),
        "experts": lambda: like([3, width, x[-1]], dtype),
        "bias": lambda: like([width], dtype),
        "signed": lambda: like([width, x[-1]], torch.int8),
        "unsigned": lambda: like([width, x[-1]], torch.uint8),
        "packed": lambda: like([width, x[-1] // 2], torch.uint8),
        "picks": lambda: like([width], torch.int64),
        "targets": lambda: f"{like(x[:-1], torch.int64)}.flatten()",
        "depths": lambda: like(x[-1:], torch.int64),
    }
