"""The table of what calls may do goes by whole names, and names ops that exist."""

import fnmatch

import pytest
import torch

from braze.dialects.ops import callees
from braze.dialects.ops.callees import Callee, callee


@pytest.mark.parametrize(
    ("target", "properties"),
    [
        ("aten.mode.default", "is_library may_wait is_exact"),
        ("aten._weight_int4pack_mm_for_cpu.default", "is_library"),
        ("aten.div.Tensor_mode", ""),
        ("aten.linalg_eigh.default", "may_wait"),
        ("aten.mm.default", "is_library is_product takes_out"),
        ("aten.mm.dtype", "is_library is_product"),
        (
            "aten._scaled_dot_product_cudnn_attention_backward.default",
            "is_library is_attention is_gradient takes_buffers seeds_on_device",
        ),
        ("prims.empty_strided.default", "is_foreign is_unspecified"),
        ("mine.attention.default", "is_foreign"),
    ],
)
def test_properties(target, properties):
    assert callee(target) == Callee(**dict.fromkeys(properties.split(), True))


def test_every_entry_names_an_op():
    ops = {schema.name.partition("::")[2] for schema in torch._C._jit_get_all_schemas()}
    entries = {entry.partition(".")[0] for entries in callees._OPS.values() for entry in entries.split()}
    assert {entry for entry in entries if not fnmatch.filter(ops, entry)} == set()
