"""What is known of the target of a call. It follows from the name alone, so it holds for a file of any age.

What depends on one call's arguments is in that call's attributes: its effect, and what it aliases or updates.
"""

import functools
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

# Braze's own target: reads the seed and the offset of torch's generator, and advances it.
PHILOX_STATE = "braze.philox_state"
# And a batch of 16-bit products whose sums stay in f32.
WIDE_BMM = "braze.wide_bmm.default"


class Callee(NamedTuple):
    # It is not ATen's, and so may keep its operands or its results: a user's op, a collective, a subgraph.
    is_foreign: bool = False
    # It is left to a library on purpose, and is no fallback.
    is_library: bool = False
    launches_nothing: bool = False
    # It waits for the device, or uses memory of the host or of a library's own cache.
    may_wait: bool = False
    # The elements of its result may be anything.
    is_unspecified: bool = False
    # It only compares or moves numbers, and so rounds nothing.
    is_exact: bool = False
    # `torch` has a function of its name, which writes the result into `out=`.
    takes_out: bool = False
    # It asks the dispatcher for its results' memory, and so can be given buffers.
    takes_buffers: bool = False
    # The ops whose time goes into arithmetic, and not into memory.
    is_product: bool = False
    is_convolution: bool = False
    is_attention: bool = False
    # Its dropout passes the seed to the backward pass in the device's memory. Other attention may use the host's.
    seeds_on_device: bool = False
    # It is the backward pass of a convolution or of attention.
    is_gradient: bool = False

    def drops_out(self, args: Iterable[Any]) -> bool:
        """Attention draws random numbers only with dropout, which is its first float argument."""
        return self.is_attention and next((arg for arg in args if isinstance(arg, float)), 0.0) != 0.0


# The ops of ATen and of prims that have each property. A `*` stands for a family, which torch's releases add to.
_OPS = {
    "is_library": """
        mm bmm addmm addbmm baddbmm addmv mv dot vdot _addmm_activation _int_mm _scaled_mm _scaled_mm_v2 _grouped_mm
        _scaled_grouped_mm _weight_int4pack_mm* _weight_int8pack_mm _trilinear _euclidean_dist
        convolution _convolution convolution_backward cudnn_convolution cudnn_convolution_transpose conv_tbc
        *attention* _transformer_encoder_layer_fwd _cudnn_rnn _cudnn_rnn_backward
        _fft_r2c _fft_c2c _fft_c2r
        sort topk kthvalue median nanmedian mode searchsorted bucketize
        multinomial randperm poisson binomial _standard_gamma _sample_dirichlet _assert_async
        """,
    "launches_nothing": """
        _local_scalar_dense _assert_scalar _assert_tensor_metadata sym_size sym_stride sym_numel sym_storage_offset
        sym_constrain_range sym_constrain_range_for_size _unsafe_view
        """,
    "may_wait": """
        linalg_* _linalg_* cholesky* _cholesky_solve_helper lu_solve lu_unpack svd geqrf orgqr ormqr triangular_solve
        *fft* *rnn* *lstm* *ctc_loss* *embedding_bag* *sparse*
        median nanmedian mode histc *histogram* bincount unique_* _unique _unique2 *nonzero* masked_select
        masked_select_backward repeat_interleave pin_memory _pin_memory record_stream _print _local_scalar_dense
        """,
    "is_unspecified": "empty empty_* new_empty new_empty_strided",
    "is_exact": """
        sort topk kthvalue median nanmedian mode searchsorted bucketize isin unique_* _unique _unique2 *nonzero*
        masked_select repeat_interleave _to_copy copy _assert_async _local_scalar_dense
        """,
    "takes_out": "mm.default addmm.default bmm.default baddbmm.default addmv.default mv.default _int_mm.default",
    "takes_buffers": "*attention* _grouped_mm _scaled_grouped_mm",
    "is_product": "mm bmm *addmm addbmm baddbmm *_mm _scaled_mm_v2 mv addmv dot vdot _addmm_activation",
    "is_convolution": "convolution convolution_backward",
    "is_attention": "*attention*",
    "seeds_on_device": """
        _scaled_dot_product_cudnn_attention _scaled_dot_product_cudnn_attention_backward
        _scaled_dot_product_flash_attention _scaled_dot_product_flash_attention_backward
        """,
    "is_gradient": "convolution_backward *attention*_backward",
}


@functools.cache
def callee(target: str) -> Callee:
    """Of a name such as "aten.mm.default". An entry with no overload stands for all of them."""
    if target == WIDE_BMM:
        return Callee(is_library=True, is_product=True)
    namespace, _, overload = target.partition(".")
    if namespace not in ("aten", "prims"):
        return Callee(is_foreign=True)
    op = overload.partition(".")[0]
    found = {
        name: any(entry == overload or fnmatchcase(op, entry) for entry in entries.split())
        for name, entries in _OPS.items()
    }
    return Callee(is_foreign=namespace != "aten", **found)
