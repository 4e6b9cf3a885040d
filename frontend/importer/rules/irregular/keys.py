"""Integers that are ordered as numbers are, for what only integers can do: atomics, and carrying a position along."""

from braze.dialects.algebra.expr import Size
from braze.dialects.types import DType
from braze.frontend.importer.builder import Builder, Tensor, decline_if

_KEY_TYPES = {DType.F32: DType.I32, DType.F64: DType.I64, DType.I64: DType.I64}
POSITIONS = (1 << 32) - 1


def _mirrored(bits: Tensor) -> Tensor:
    """The bits of negative floats count the wrong way. This is its own inverse."""
    return bits.apply("xor", (bits >> bits.dtype.bits - 1) & bits.dtype.limits[1])


def key_of(b: Builder, x: Tensor, nan_is_greatest: bool = True) -> Tensor:
    """An i32 or an i64. A NaN takes one end of its range, and -0 is below 0."""
    decline_if(x.dtype in (DType.U32, DType.U64))
    dtype = _KEY_TYPES.get(x.dtype.wide, DType.I32)
    if not x.dtype.is_float:
        return x.to(dtype)
    return x.isnan().where(
        b.constant(dtype.limits[nan_is_greatest], dtype), _mirrored(b.bitcast(x.to(x.dtype.wide), dtype))
    )


def number_of(b: Builder, key: Tensor, dtype: DType) -> Tensor:
    return b.bitcast(_mirrored(key), dtype.wide) if dtype.is_float else key.to(dtype)


def with_position(b: Builder, key: Tensor, dim: int) -> Tensor:
    """An i64 that no other along `dim` equals. Of equal keys, the first becomes the greatest."""
    length: Size = key.shape[dim]
    decline_if(key.dtype is not DType.I32 or b.hint(length) > POSITIONS)
    return (key.to(DType.I64) << 32) | (POSITIONS - b.positions(key.shape, dim))


def position_in(placed: Tensor) -> Tensor:
    return POSITIONS - (placed & POSITIONS)


def key_in(placed: Tensor) -> Tensor:
    return (placed >> 32).to(DType.I32)
