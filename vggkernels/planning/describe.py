"""Check a call's arguments as torch.nn.functional does, and describe it as a problem and an output tensor."""

from __future__ import annotations

from numbers import Real
from typing import Any, NamedTuple

from vggkernels.planning.problem import Activation, Dtype, Layout, Pair, Problem, Triple

MAX_STEP = 2**31 - 1  # for strides, padding and dilation


class Operand(NamedTuple):
    """All that planning needs to know of a tensor."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    aligned: bool = True


class Description(NamedTuple):
    problem: Problem
    shape: tuple[int, ...]  # of the tensor that the caller gets
    strides: tuple[int, ...]


def describe_conv2d(
    dtype: Dtype,
    input: Operand,
    weight: Operand,
    bias: Operand | None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: Any = 1,
    activation: Any = None,
    pool: Any = None,
    tf32: bool = False,
    *,
    on_gpu: bool = True,
) -> Description:
    if len(input.shape) not in (3, 4):
        raise ValueError(f"input must have 4 dimensions, or 3 without a batch, but has shape {input.shape}")
    if len(weight.shape) != 4:
        raise ValueError(f"weight must have 4 dimensions, but has shape {weight.shape}")
    unbatched = len(input.shape) == 3
    if unbatched:
        input = Operand((1, *input.shape), (input.shape[0] * input.strides[0], *input.strides), input.aligned)
    stride, dilation = _pair("stride", stride, least=1), _pair("dilation", dilation, least=1)
    groups, pool = _integer("groups", groups, least=1), _pool_side(pool)
    _check_channels(input, weight, bias, groups)

    span = Pair(*((taps - 1) * step + 1 for taps, step in zip(weight.shape[2:], dilation, strict=True)))
    before, total = _padding(padding, span, stride)
    shape = (input.shape[0], weight.shape[0], *_output_image(input, total, span, stride, pool))
    # PyTorch answers in channels_last if either operand has it, except that cuDNN has none for float64.
    channels_last = (_is_channels_last(input) or _is_channels_last(weight)) and not (on_gpu and dtype is Dtype.float64)
    strides = dense_strides(shape, (1, 3, 2, 0) if channels_last else (3, 2, 1, 0))
    problem = Problem(
        dtype,
        Layout.of(*input),
        Layout.of(*weight),
        Layout.of(shape, strides),
        stride=Triple(1, *stride),
        padding=Triple(0, *before),
        dilation=Triple(1, *dilation),
        groups=groups,
        group_stride=weight.shape[0] // groups * weight.strides[0] * (groups > 1),
        bias_stride=bias.strides[0] if bias else 0,
        pool=pool,
        activation=_activation(activation),
        tf32=tf32,
    )
    return Description(problem, shape[unbatched:], strides[unbatched:])


def describe_linear(
    dtype: Dtype, input: Operand, weight: Operand, bias: Operand | None, activation: Any = None, tf32: bool = False
) -> Description:
    """`input` has one dimension or two: the caller folds any others into the rows."""
    if not input.shape:
        raise ValueError("input must have at least 1 dimension, but is a scalar")
    if len(weight.shape) not in (1, 2):
        raise ValueError(f"weight must have 1 or 2 dimensions, but has shape {weight.shape}")
    (rows, features), (row_step, feature_step) = (1, *input.shape)[-2:], (0, *input.strides)[-2:]
    (outputs, inputs), weight_steps = (1, *weight.shape)[-2:], (0, *weight.strides)[-2:]
    if features != inputs:
        raise ValueError(f"input has {features} features, but weight of shape {weight.shape} takes {inputs}")
    if bias and bias.shape not in ((outputs,), (1,), ()):
        raise ValueError(f"bias must have shape ({outputs},) or be a scalar, but has shape {bias.shape}")
    problem = Problem(
        dtype,
        Layout.of((1, inputs, 1, rows), (0, feature_step, 0, row_step), input.aligned),
        Layout.of((outputs, inputs, 1, 1), (*weight_steps, 0, 0), weight.aligned),
        Layout.of((1, outputs, 1, rows), (0, 1, 0, outputs)),
        bias_stride=bias.strides[0] if bias and bias.shape == (outputs,) else 0,
        activation=_activation(activation),
        tf32=tf32,
        linear=True,
    )
    shape = (*input.shape[:-1], *weight.shape[:-1])
    return Description(problem, shape, dense_strides(shape, tuple(reversed(range(len(shape))))))


def _integer(name: str, value: Any, least: int) -> int:
    """Equal options share a cached plan, so 2.0 counts as 2."""
    if not isinstance(value, Real) or value % 1:
        raise TypeError(f"{name} takes integers, not {value!r}")
    number = int(float(value))
    if not least <= number <= MAX_STEP:
        raise ValueError(f"{name} must be between {least} and {MAX_STEP}, but is {number}")
    return number


def _pair(name: str, value: Any, least: int) -> Pair:
    values = value if isinstance(value, tuple) else (value,)
    if len(values) not in (1, 2):
        raise ValueError(f"{name} must be one integer or two, but is {value!r}")
    return Pair(_integer(name, values[0], least), _integer(name, values[-1], least))


def _activation(activation: Any) -> Activation:
    if activation not in (None, "relu"):
        raise ValueError(f"activation must be None or 'relu', but is {activation!r}")
    return Activation[activation or "none"]


def _pool_side(pool: Any) -> int:
    if pool not in (None, 2):
        raise ValueError(f"pool must be None or 2, but is {pool!r}")
    return 1 if pool is None else 2


def _check_channels(input: Operand, weight: Operand, bias: Operand | None, groups: int) -> None:
    outputs, inputs = weight.shape[0], weight.shape[1] * groups
    if 0 in weight.shape:
        raise ValueError(f"weight must not be empty, but has shape {weight.shape}")
    if outputs % groups:
        raise ValueError(f"groups={groups} does not divide weight's {outputs} output channels")
    if input.shape[1] != inputs:
        raise ValueError(
            f"input has {input.shape[1]} channels, but weight {weight.shape} with groups={groups} takes {inputs}"
        )
    if bias and bias.shape != (outputs,):
        raise ValueError(f"bias must have shape ({outputs},), but has shape {bias.shape}")


def _padding(padding: Any, span: Pair, stride: Pair) -> tuple[Pair, Pair]:
    """The padding before the image, and that on both sides together."""
    if padding == "same":
        if stride != (1, 1):
            raise ValueError(f"padding='same' needs stride 1, but stride is {tuple(stride)}")
        return Pair((span.y - 1) // 2, (span.x - 1) // 2), Pair(span.y - 1, span.x - 1)
    if isinstance(padding, str) and padding != "valid":
        raise ValueError(f"padding must be 'same', 'valid' or integers, but is {padding!r}")
    before = _pair("padding", 0 if padding == "valid" else padding, least=0)
    return before, Pair(2 * before.y, 2 * before.x)


def _output_image(input: Operand, padding: Pair, span: Pair, stride: Pair, pool: int) -> Pair:
    batch, _, height, width = input.shape
    if batch and not height * width:
        raise ValueError(f"input must have at least one pixel, but is {height}×{width}")
    padded = Pair(height + padding.y, width + padding.x)
    if padded.y < span.y or padded.x < span.x:
        raise ValueError(f"input is {padded.y}×{padded.x} with padding, smaller than weight's {span.y}×{span.x} filter")
    image = Pair((padded.y - span.y) // stride.y + 1, (padded.x - span.x) // stride.x + 1)
    if min(image) < pool:
        raise ValueError(f"pool={pool} does not fit the convolution's {image.y}×{image.x} output")
    return Pair(image.y // pool, image.x // pool)


def _is_channels_last(tensor: Operand) -> bool:
    """PyTorch's reading of strides: they grow from channels to batch. Where both layouts fit, it says NCHW."""
    shape, strides, _ = tensor
    if strides[1] == 0 or 0 in shape:
        return False
    reach = 0
    for dim in (1, 3, 2):
        if strides[dim] < reach:
            return False
        reach = strides[dim] * shape[dim]
    return strides[1] != reach <= strides[0]


def dense_strides(shape: tuple[int, ...], innermost_first: tuple[int, ...]) -> tuple[int, ...]:
    strides, step = [0] * len(shape), 1
    for dim in innermost_first:
        strides[dim], step = step, step * max(shape[dim], 1)
    return tuple(strides)
