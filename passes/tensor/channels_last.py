"""Keeps the activations between convolutions in the layout that the library computes in."""

from dataclasses import dataclass, replace

from braze.dialects.graph import Module, Op, Value
from braze.dialects.ops.elementwise import ELEMENTWISE
from braze.dialects.ops.tensor import CALL
from braze.dialects.types import TensorType
from braze.passes.base import Pass

CONVOLUTION = "aten.convolution.default"
# With fewer, the conversions on the way in and out cost what the others save.
LEAST_CONVOLUTIONS = 3
# Ops whose meaning does not depend on how their operands and results are laid out.
FREE = {f"braze.{name}" for name in (*ELEMENTWISE, "reduce", "insert", "gather", "view")}


def _channels_last(type: TensorType) -> TensorType:
    _, channels, height, width = type.shape
    return replace(type, strides=(height * width * channels, 1, width * channels, channels))


def _is_image(value: Value) -> bool:
    return isinstance(value.type, TensorType) and len(value.type.shape) == 4 and 0 not in value.type.shape


def _is_channels_last(value: Value) -> bool:
    return _is_image(value) and value.type == _channels_last(value.tensor)


def _gains(op: Op) -> bool:
    """Tensor cores take 16-bit operands with their channels side by side."""
    if op.name != CALL or op.attrs["target"] != CONVOLUTION or not all(map(_is_image, [*op.operands[:2], op.result])):
        return False
    image = op.result.tensor
    return image.dtype.is_float and image.dtype.bits == 16 and not image.device and not _is_channels_last(op.result)


@dataclass(frozen=True)
class ChannelsLast(Pass):
    """Run convolutions, and the ops between them, with channels last.

    Otherwise the library transposes each one's input and result. Every value keeps a twin in its first layout, for
    outputs and other calls; fusion drops the twins that nothing needs. A graph that returns many of its activations,
    for a backward pass, is left alone.

        %y = convolution(%x, %w)          ->      %y = convert(convolution(convert(%x), convert(%w)))
    """

    name = "channels-last"

    def run(self, module: Module) -> None:
        convolutions = sum(map(_gains, module.main.ops))
        returned = sum(map(_is_image, module.main.returned))
        if module.kernels or not module.target.aligns_vectors or convolutions < max(LEAST_CONVOLUTIONS, 2 * returned):
            return
        ops: list[Op] = []
        # Each value that follows from a convolution, and its twin with channels last if it is an image.
        twins: dict[Value, Value] = {}

        def converted(value: Value, op: Op) -> Value:
            type = _channels_last(value.tensor)
            if twins.get(value, value).type != type:
                ops.append(Op("braze.convert", [value], [type], loc=op.loc))
                twins[value] = ops[-1].result
            return twins.get(value, value)

        for op in module.main.ops:
            follows = op.name in FREE and any(operand in twins for operand in op.operands)
            if _gains(op):
                weight = op.operands[1]
                # A weight of 1 x 1 is the same in both layouts.
                weight = weight if weight.tensor.shape[2:] == (1, 1) else converted(weight, op)
                operands = [converted(op.operands[0], op), weight, *op.operands[2:]]
            elif follows and op.name != "braze.view" and _is_image(op.result):
                operands = [twins.get(operand, operand) for operand in op.operands]
            else:
                if follows or (op.attrs.get("target") == CONVOLUTION and _is_channels_last(op.result)):
                    twins[op.result] = op.result
                ops.append(op)
                continue
            ops.append(Op(op.name, operands, [_channels_last(op.result.tensor)], op.attrs, op.loc))
            twins[op.result] = ops[-1].result
            op.name, op.operands, op.attrs = "braze.convert", [ops[-1].result], {}
            ops.append(op)
        module.main.ops = ops
