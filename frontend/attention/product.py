"""The product that makes scores, and where it is worth it."""

import math

import torch

from braze.dialects.ops.tensor import CONTRACT
from braze.frontend.compat import internals
from braze.frontend.importer.builder import Builder, Tensor
from braze.frontend.importer.rules import RULES, Rule
from braze.passes.fusion.products import MOST_SHALLOW
from braze.runtime.host.wide_product import wide_bmm
from braze.runtime.options import Options

NARROW = (torch.bfloat16, torch.float16)
# Without tensor cores the library is several times as quick, so scores are stored up to this many bytes. In f32 on a
# CPU, generated code takes from 0.6 times as long, under a causal mask, to four times, at a width of 128.
MOST_STORED, MOST_STORED_ON_CPU = 4 << 30, 128 << 20

# A batch of products, in at least f32, that each kernel computes for itself.
torch.library.define("braze::scores_of", "(Tensor left, Tensor right) -> Tensor")
scores_of = torch.ops.braze.scores_of.default


def _multiply(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    product: torch.Tensor = (wide_bmm if left.dtype in NARROW else torch.bmm)(left, right)
    return product


torch.library.impl("braze::scores_of", "default", _multiply)
torch.library.register_fake("braze::scores_of", _multiply)


def _scores_of(b: Builder, left: Tensor, right: Tensor) -> Tensor:
    # Fusion sees to it that every kernel finds the same bits.
    b.ordered = False
    op = RULES[wide_bmm].build(b, left, right).value.op
    return b.pure(CONTRACT, op.operands, b.out, **op.attrs, scores=True)


RULES[scores_of] = Rule(_scores_of, fusible=False)


def _on_gpu(x: torch.Tensor, options: Options) -> bool:
    return x.is_cuda or options.simulate is not None


def is_tf32(x: torch.Tensor) -> bool:
    return x.is_cuda and x.dtype is torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"


def has_cores(x: torch.Tensor, options: Options) -> bool:
    """Under `batch_invariant`, a CPU generates the same products as a GPU."""
    return (_on_gpu(x, options) or options.batch_invariant) and x.dtype in NARROW


def is_unstored(left: torch.Tensor, right: torch.Tensor, options: Options) -> bool:
    """Whether the scores `left @ right` are better computed again."""
    *batch, depth = map(internals.size_hint, left.shape)
    size = math.prod(batch) * internals.size_hint(right.shape[-1])
    if options.products == "library" or not (size and 0 < depth <= MOST_SHALLOW and left.is_floating_point()):
        return False
    most = MOST_STORED if _on_gpu(left, options) or left.dtype in NARROW else MOST_STORED_ON_CPU
    most = 0 if is_tf32(left) else most
    crowds = size * left.element_size() >= most and size > internals.size_hint(left.numel())
    chosen = options.products == "fused" or has_cores(left, options) or (crowds and not options.batch_invariant)
    return left.element_size() > 1 and chosen
