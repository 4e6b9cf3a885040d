"""Products on sm_90 whose operands take the same shared memory with different swizzles."""

import re

import pytest
import torch
from support import check

from braze.runtime.compat import descriptors, triton_adapter

WIDE, NARROW = 0x40000040 << 32, (0xC0000010 << 32) - 2**64


def two_products(first, second):
    return f"""
    cvt.u64.u32 %rd1, %r1;
    or.b64 %rd2, %rd1, {first};
    wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {{%r2}}, %rd9, %rd2, 0, 1, 1, 0, 0;
    add.s64 %rd3, %rd1, {second + 32};
    wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {{%r2}}, %rd9, %rd3, 0, 1, 1, 0, 0;
    add.s64 %rd4, %rd1, 16;
    """


def test_only_an_address_with_two_swizzles_is_rewritten():
    assert descriptors.built_from_halves(two_products(WIDE, WIDE)) == two_products(WIDE, WIDE)
    ptx = descriptors.built_from_halves(two_products(WIDE, NARROW))
    assert "or.b32 lower, lower, 0x0; mov.b64 %rd2, {lower, 0x40000040};" in ptx
    assert "add.u32 lower, lower, 0x20; mov.b64 %rd3, {lower, 0xc0000010};" in ptx
    assert "add.s64 %rd4, %rd1, 16;" in ptx


def product(depth, columns):
    """Of 64 rows. Its larger operand comes first in shared memory, with a swizzle that follows from its shape."""
    lines, tiles, key = [], {}, f"{depth}_{columns}"
    for name, shape, type in ("a", (64, depth), "f16"), ("b", (depth, columns), "f16"), ("c", (64, columns), "f32"):
        size, base, at = shape[0] * shape[1], "%y" if name == "c" else "%x", f"%{name}{key}"
        numbers, pointers, values = (f"tensor<{shape[0]}x{shape[1]}x{t}>" for t in ("i32", f"!tt.ptr<{type}>", type))
        tiles[name] = values
        lines += [
            f"{at}i = tt.make_range {{start = 0 : i32, end = {size} : i32}} : tensor<{size}xi32>",
            f"{at}j = tt.reshape {at}i : tensor<{size}xi32> -> {numbers}",
            f"{at}s = tt.splat {base} : !tt.ptr<{type}> -> {pointers}",
            f"{at}p = tt.addptr {at}s, {at}j : {pointers}, {numbers}",
            f"{at} = tt.load {at}p : {pointers}",
        ]
    lines.append(f"%d{key} = tt.dot %a{key}, %b{key}, {at} : {tiles['a']} * {tiles['b']} -> {values}")
    return "\n".join([*lines, f"tt.store {at}p, %d{key} : {pointers}\n"])


def test_the_rewritten_ptx_is_what_gets_assembled(monkeypatch):
    head = "tt.func public @wide_then_narrow(%x: !tt.ptr<f16>, %y: !tt.ptr<f32>)"
    ttir = f"module {{\n{head} {{{product(16, 128)}{product(32, 32)}{product(64, 16)}tt.return\n}}\n}}"
    ours = triton_adapter.compile_ttir(ttir, 4, 90)
    monkeypatch.setattr(descriptors, "built_from_halves", lambda ptx: ptx)
    theirs = triton_adapter.compile_ttir(ttir, 4, 90)
    assert len(set(re.findall(r"\{lower, (\w+)\}", ours.ptx))) >= 2
    assert ours.image != theirs.image and ours.shared_bytes == theirs.shared_bytes


@pytest.mark.gpu
def test_a_wide_product_and_then_a_narrow_one(device):
    def f(w, x, shared, narrow):
        return ((x @ w.mT) @ shared.mT).amin(-1), (shared @ narrow).float().logsumexp(-1)

    shapes = (40, 129), (128, 129), (40, 256), (40, 4)
    w, x, shared, narrow = (torch.randint(-1, 2, shape, device=device).half() for shape in shapes)
    check(f, w, x, shared.mT, narrow, products="fused")
