"""Check a call's arguments as torch.nn.functional does, and work out its output. Sizes may be symbolic."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from vggkernels.planner.problem import Activation, Dtype

MAX_STEP = 2**31 - 1  # for strides, padding and dilation
MASK_CHANNELS = 4  # to a byte

Shape = tuple[int, ...]
Numbers = tuple[float, float, float]  # alpha, beta and the slope of leaky ReLU

DEFAULT_ALPHA, DEFAULT_BETA, DEFAULT_SLOPE = DEFAULT_NUMBERS = (1.0, 1.0, 0.01)


class Operand(NamedTuple):
    """All that planning needs to know of a tensor."""

    shape: Shape
    strides: Shape
    aligned: bool = True
    wide: bool = False  # float32 beside 16-bit operands


class Operands(NamedTuple):
    dtype: Dtype
    input: Operand
    weight: Operand
    bias: Operand | None = None


class ExtraOperands(NamedTuple):
    scale: Operand | None = None
    residual: Operand | None = None
    slopes: Operand | None = None
    mask: Operand | None = None
    out: Operand | None = None  # the caller's own tensor for the output
    second: Operand | None = None  # as in `Extras`
    control: Operand | None = None  # a guard, or lists of images


class Layer(NamedTuple):
    """What a layer and its gradients share, as the caller wrote it, but in Python's integers and tuples."""

    rank: int  # of the image; 0 for a linear layer
    transposed: bool = False
    stride: Any = 1
    padding: Any = 0  # or a Margin for each axis
    dilation: Any = 1
    groups: Any = 1
    output_padding: Any = 0
    tf32: bool | None = False  # None if left open: forward then reads PyTorch's flags, and backward is full fp32
    plan: str | None = None


class Margin(NamedTuple):
    """Zero padding that differs between an axis's two ends."""

    before: int
    after: int


class Epilogue(NamedTuple):
    activation: str | None = None
    pool: int | None = None
    keep: str | None = None  # "before" or "after" the activation
    mask: bool = False  # write one, for the gradient of ReLU and the pool
    wide: bool = False  # float32 outputs from 16-bit operands
    channels_last: bool | None = None  # of the outputs; None for PyTorch's choice
    result: str | None = None  # the name of the outputs' dtype, where that or the operands' is narrow
    rounded: bool = False  # its FP8 operands stand for wider ones, so their own error outweighs that of a long sum


class Steps(NamedTuple):
    """A layer's checked geometry, with a number for each axis of the image."""

    stride: Shape
    padding: Shape  # before the image
    dilation: Shape
    groups: int
    growth: Shape  # what padding adds to the fine side in all; output padding takes from it


class Outputs(NamedTuple):
    output: Operand
    unpooled: Operand


def steps_of(layer: Layer, weight: Shape) -> Steps:
    rank = layer.rank
    stride, dilation = _axes("stride", layer.stride, rank, 1), _axes("dilation", layer.dilation, rank, 1)
    groups = _integer("groups", layer.groups, least=1)
    if isinstance(layer.padding, tuple) and layer.padding and isinstance(layer.padding[0], tuple):
        return Steps(stride, tuple(each[0] for each in layer.padding), dilation, groups, tuple(map(sum, layer.padding)))
    if layer.transposed or not isinstance(layer.padding, str):
        before = _axes("padding", layer.padding, rank, 0)
        extra = _axes("output_padding", layer.output_padding, rank, 0)
        if any(more >= max(steps) for more, *steps in zip(extra, stride, dilation, strict=True)):
            raise ValueError(f"output_padding must be smaller than stride or dilation, but is {extra}")
        return Steps(stride, before, dilation, groups, tuple(2 * a - b for a, b in zip(before, extra, strict=True)))
    if layer.padding not in ("same", "valid"):
        raise ValueError(f"padding must be 'same', 'valid' or integers, but is {layer.padding!r}")
    if layer.padding == "same" and set(stride) != {1}:
        raise ValueError(f"padding='same' needs stride 1, but stride is {stride}")
    growth = tuple(span - 1 if layer.padding == "same" else 0 for span in _spans(weight, dilation))
    return Steps(stride, tuple(total // 2 for total in growth), dilation, groups, growth)


def after_frames(layer: Layer, operands: Operands, earlier: Operand) -> Layer:
    """The 3-D layer with room in its padding for frames that come before its input."""
    shape = operands.input.shape
    if (*earlier.shape[:2], *earlier.shape[3:]) != (*shape[:2], *shape[3:]):
        raise RuntimeError("Sizes of tensors must match except in dimension 2")
    steps = steps_of(layer, operands.weight.shape)
    sides = zip(steps.padding, steps.growth, (earlier.shape[2], 0, 0), strict=True)
    return layer._replace(padding=tuple(Margin(before + more, growth - before) for before, growth, more in sides))


def outputs_of(operands: Operands, extra: ExtraOperands, on_gpu: bool, layer: Layer, epilogue: Epilogue) -> Outputs:
    """Checks everything. An unbatched input gives unbatched outputs."""
    if operands.dtype.bytes == 1 and not epilogue.result:
        raise TypeError(f"input is {operands.dtype.name}, so out_dtype must name the result's dtype")
    shape = (_convolution_shape if layer.rank else _linear_shape)(operands, layer)
    channels = shape[-1 - layer.rank] if layer.rank or len(operands.weight.shape) == 2 else 1
    _check_vectors(operands.bias, extra, channels, scalar_bias=not layer.rank)
    check_epilogue(epilogue, layer.rank)
    if (epilogue.activation == "prelu") != (extra.slopes is not None):
        raise ValueError("slope must be a tensor for activation='prelu', and for no other activation")
    if extra.residual:
        broadcast("residual", extra.residual, shape)
        if extra.residual.wide != epilogue.wide and not epilogue.result:
            raise TypeError("residual must have the output's dtype")
    if epilogue.pool and any(side < 2 for side in shape[-2:]):
        raise ValueError(f"pool=2 does not fit the convolution's {_sides(shape[-2:])} output")
    channels_last = epilogue.channels_last
    if channels_last is None:
        channels_last = _answers_channels_last(operands, layer, on_gpu)
    pooled = (*shape[:-2], shape[-2] // 2, shape[-1] // 2) if epilogue.pool else shape
    if extra.out and extra.out.shape != pooled:
        raise ValueError(f"out has shape {extra.out.shape}, but the result has shape {pooled}")
    return Outputs(extra.out or dense(pooled, layer.rank, channels_last), dense(shape, layer.rank, channels_last))


def check_epilogue(epilogue: Epilogue, rank: int) -> None:
    names = [activation.name for activation in Activation][1:]
    if epilogue.activation not in (None, *names):
        raise ValueError(f"activation must be None or {' or '.join(map(repr, names))}, but is {epilogue.activation!r}")
    if epilogue.pool not in (None, 2):
        raise ValueError(f"pool must be None or 2, but is {epilogue.pool!r}")
    if epilogue.pool and rank != 2:
        raise ValueError("pool=2 is a 2×2 window, which only 2-D convolutions take")
    if epilogue.keep not in (None, "before", "after"):
        raise ValueError(f"keep must be None, 'before' or 'after', but is {epilogue.keep!r}")


def dense(shape: Shape, rank: int, channels_last: bool) -> Operand:
    return Operand(shape, dense_strides(shape, order_of(len(shape), rank, channels_last)))


def order_of(dims: int, rank: int, channels_last: bool) -> Shape:
    """A layout's dimensions, innermost first."""
    order = list(reversed(range(dims)))
    if channels_last and rank:
        order.insert(0, order.pop(rank))
    return tuple(order)


def dense_strides(shape: Shape, innermost_first: Shape) -> Shape:
    strides, step = [0] * len(shape), 1
    for dim in innermost_first:
        strides[dim], step = step, step * (shape[dim] or 1)
    return tuple(strides)


def mask_shape(shape: Shape) -> Shape:
    """Of the mask of a batched, unpooled activation."""
    return (shape[0], *shape[2:], (shape[1] + MASK_CHANNELS - 1) // MASK_CHANNELS)


def broadcast(name: str, operand: Operand, shape: Shape) -> Operand:
    missing = len(shape) - len(operand.shape)
    sizes, strides = (1,) * missing + operand.shape, (0,) * missing + operand.strides
    if missing < 0 or any(size != wanted and size != 1 for size, wanted in zip(sizes, shape, strict=True)):
        raise ValueError(f"{name} has shape {operand.shape}, which does not broadcast to the output's {shape}")
    steps = tuple(0 if size == 1 else step for size, step in zip(sizes, strides, strict=True))
    return operand._replace(shape=shape, strides=steps)


def batched(operand: Operand, rank: int) -> Operand:
    if len(operand.shape) == rank + 2:
        return operand
    reach = operand.shape[0] * operand.strides[0]
    return operand._replace(shape=(1, *operand.shape), strides=(reach, *operand.strides))


def _linear_shape(operands: Operands, layer: Layer) -> Shape:
    input, weight = operands.input.shape, operands.weight.shape
    if not input:
        raise ValueError("input must have at least 1 dimension, but is a scalar")
    if len(weight) not in (1, 2):
        raise ValueError(f"weight must have 1 or 2 dimensions, but has shape {weight}")
    if input[-1] != weight[-1]:
        raise ValueError(f"input has {input[-1]} features, but weight of shape {weight} takes {weight[-1]}")
    return (*input[:-1], *weight[:-1])


def _convolution_shape(operands: Operands, layer: Layer) -> Shape:
    input, weight, rank = operands.input.shape, operands.weight.shape, layer.rank
    if len(input) not in (rank + 1, rank + 2):
        raise ValueError(f"input must have {rank + 2} dimensions, or {rank + 1} without a batch, but has shape {input}")
    if len(weight) != rank + 2:
        raise ValueError(f"weight must have {rank + 2} dimensions, but has shape {weight}")
    steps = steps_of(layer, weight)
    batch, channels, image = input[: -rank - 1], input[-rank - 1], input[-rank:]
    if 0 in weight:
        raise ValueError(f"weight must not be empty, but has shape {weight}")
    if weight[0] % steps.groups:
        side = "input" if layer.transposed else "output"
        raise ValueError(f"groups={steps.groups} does not divide weight's {weight[0]} {side} channels")
    outputs, inputs = (weight[0], weight[1] * steps.groups)[:: -1 if layer.transposed else 1]
    if channels != inputs:
        raise ValueError(
            f"input has {channels} channels, but weight {weight} with groups={steps.groups} takes {inputs}"
        )
    if 0 in image and 0 not in batch:
        raise ValueError(f"input must have at least one pixel, but is {_sides(image)}")
    return (*batch, outputs, *(_fine_image if layer.transposed else _coarse_image)(image, weight, steps))


def _coarse_image(image: Shape, weight: Shape, steps: Steps) -> Shape:
    spans = _spans(weight, steps.dilation)
    padded = [side + more for side, more in zip(image, steps.growth, strict=True)]
    if any(side < span for side, span in zip(padded, spans, strict=True)):
        raise ValueError(f"input is {_sides(padded)} with padding, smaller than weight's {_sides(spans)} filter")
    return tuple((side - span) // step + 1 for side, span, step in zip(padded, spans, steps.stride, strict=True))


def _fine_image(image: Shape, weight: Shape, steps: Steps) -> Shape:
    axes = zip(image, steps.stride, _spans(weight, steps.dilation), steps.growth, strict=True)
    sides = tuple((side - 1) * step + span - less for side, step, span, less in axes)
    if any(side < 1 for side in sides):
        raise ValueError(f"padding={steps.padding} leaves an output of {_sides(sides)} pixels")
    return sides


def _spans(weight: Shape, dilation: Shape) -> Shape:
    return tuple((taps - 1) * step + 1 for taps, step in zip(weight[2:], dilation, strict=True))


def _sides(sides: Sequence[int]) -> str:
    return "×".join(map(str, sides))


def _check_vectors(bias: Operand | None, extra: ExtraOperands, channels: int, scalar_bias: bool) -> None:
    vectors = {"bias": bias, "scale": extra.scale, "slope": extra.slopes}
    for name, vector in vectors.items():
        scalar = scalar_bias or name != "bias"
        if vector and vector.shape != (channels,) and not (scalar and vector.shape in ((), (1,))):
            wanted = f"({channels},){' or be a scalar' * scalar}"
            raise ValueError(f"{name} must have shape {wanted}, but has shape {vector.shape}")
    if len({vector.wide for vector in vectors.values() if vector}) > 1:
        raise TypeError("bias, scale and slope must have one dtype")


def _integer(name: str, value: Any, least: int) -> int:
    if not isinstance(value, int):
        raise TypeError(f"{name} takes integers, not {value!r}")
    if not least <= value <= MAX_STEP:
        raise ValueError(f"{name} must be between {least} and {MAX_STEP}, but is {value}")
    return value


def _axes(name: str, value: Any, rank: int, least: int) -> Shape:
    values = value if isinstance(value, tuple) else (value,)
    if len(values) not in (1, rank):
        counts = ("one integer", "one integer or two", "one integer or three")[rank - 1]
        raise ValueError(f"{name} must be {counts}, but is {value!r}")
    return tuple(_integer(name, each, least) for each in values * rank)[:rank]


def _answers_channels_last(operands: Operands, layer: Layer, on_gpu: bool) -> bool:
    """PyTorch does if either operand has that layout. It has none for float64 on a GPU or in 3-D."""
    rank = layer.rank
    if on_gpu and layer.transposed:  # nor where cuDNN declines
        strides, extras = _axes("stride", layer.stride, rank, 1), _axes("output_padding", layer.output_padding, rank, 0)
        if any(extra >= stride for extra, stride in zip(extras, strides, strict=True)):
            return False
    if not rank or (operands.dtype is Dtype.float64 and (on_gpu or rank == 3)):
        return False
    by_input = rank > 1 and _is_channels_last(batched(operands.input, rank))  # it copies a permuted 1-D input
    return by_input or _is_channels_last(operands.weight)


def _is_channels_last(tensor: Operand) -> bool:
    """PyTorch's reading of strides: they grow from channels to batch. Where both layouts fit, it says NCHW."""
    shape, strides = tensor.shape, tensor.strides
    if strides[1] == 0 or 0 in shape:
        return False
    reach = 0
    for dim in (1, *range(len(shape) - 1, 1, -1)):
        if strides[dim] < reach:
            return False
        reach = strides[dim] * shape[dim]
    return bool(strides[1] != reach <= strides[0])
