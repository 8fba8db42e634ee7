"""Describe a layer, or one of its gradients, as a problem and the tensors that it fills."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from vggkernels.planner.arguments import (
    Epilogue,
    ExtraOperands,
    Layer,
    Operand,
    Operands,
    Shape,
    after_frames,
    batched,
    broadcast,
    dense,
    dense_strides,
    mask_shape,
    outputs_of,
    steps_of,
)
from vggkernels.planner.machine import Machine
from vggkernels.planner.plans import Plan
from vggkernels.planner.problem import Activation, Dtype, Extras, Form, Keep, Layout, Mask, Pair, Problem, Triple
from vggkernels.planner.simt.pointwise import pointwise_plan

__all__ = ["Operand", "dense_strides"]


class Description(NamedTuple):
    problem: Problem
    output: Operand | None  # the weight's gradient, if that is the problem
    kept: Operand | None = None
    mask: Shape | None = None  # of a mask to write
    plan: str | None = None  # the caller's constraints
    direction: str = "forward"
    planner: Callable[[Machine | None], Plan] | None = None  # where no kernels compete, as for a norm
    channel_sums: bool = False
    kept_dtype: str | None = None  # where that result is no activation


def describe_forward(
    operands: Operands,
    extra: ExtraOperands,
    on_gpu: bool,
    layer: Layer,
    epilogue: Epilogue,
    scaled: bool = False,
    moments: bool = False,
) -> Description:
    """A linear layer's input has one dimension or two: the caller folds any others into the rows.

    `moments` asks for those of the output in place of a mask, and moments.py decides whether they are written.
    """
    layer = after_frames(layer, operands, extra.second) if extra.second else layer
    output, unpooled = outputs_of(operands, extra, on_gpu, layer, epilogue)
    rank, keep = layer.rank, Keep[epilogue.keep or "nothing"]
    if epilogue.mask and epilogue.pool and not epilogue.keep and any(side % 2 for side in unpooled.shape[-2:]):
        keep = Keep.after  # so that the mask covers the pixels that pooling drops
    kept = None if keep is Keep.nothing else unpooled
    residual = extra.residual and broadcast("residual", extra.residual, unpooled.shape)

    def layout(result: Operand) -> Layout:
        if rank or len(operands.weight.shape) == 2:
            return _layout(result, rank)
        return _layout(result._replace(shape=(*result.shape, 1), strides=(*result.strides, 0)), rank)

    problem = replace(
        _problem(operands, layout(output), layer, layer.transposed),
        bias_stride=step_of(operands.bias),
        pool=2 if epilogue.pool else 1,
        activation=Activation[epilogue.activation or "none"],
        extras=Extras(
            scaled=scaled or extra.scale is not None,
            wide=epilogue.wide,
            float_channels=any(vector and vector.wide for vector in (operands.bias, extra.scale, extra.slopes)),
            keep=keep,
            mask=Mask.write if epilogue.mask else Mask.none,
            residual=residual and layout(residual),
            kept=kept and layout(kept),
            scale_stride=step_of(extra.scale),
            slope_stride=step_of(extra.slopes),
            moments=moments,
            second=extra.second and layout(extra.second),
            result=Dtype[epilogue.result] if epilogue.result else None,
            rounded=epilogue.rounded,
            guarded=extra.control is not None,
        ),
    )
    if _is_linear_in_effect(problem):
        problem = replace(problem, input=_as_row(problem.input), output=_as_row(problem.output), linear=True)
    return Description(problem, output, kept, mask_shape(unpooled.shape) if epilogue.mask else None, layer.plan)


def describe_epilogue(
    operands: Operands, extra: ExtraOperands, on_gpu: bool, epilogue: Epilogue, scaled: bool
) -> Description:
    """A pass over `operands.input`, which holds a convolution's sums. It is described as a depthwise 1×1 layer."""
    _, channels, *image = operands.input.shape
    weight = dense((channels, 1, *[1] * len(image)), len(image), False)
    layer = Layer(len(image), groups=channels)
    description = describe_forward(operands._replace(weight=weight), extra, on_gpu, layer, epilogue, scaled)
    planner = partial(pointwise_plan, description.problem, float_input=False, channel_sums=False)
    return description._replace(planner=planner)


def describe_indexed(
    operands: Operands,
    extra: ExtraOperands,
    on_gpu: bool,
    layer: Layer,
    epilogue: Epilogue,
    scaled: bool,
    gathers: bool,
    scatters: bool,
) -> Description:
    """`extra.control` has a row for each list of images. The problem has as many images as a row has entries."""
    assert extra.control
    count, input, out = extra.control.shape[-1], operands.input, extra.out

    def listed(images: Operand) -> Operand:
        return images._replace(shape=(count, *images.shape[1:]))

    operands = operands._replace(input=listed(input))
    extra = extra._replace(out=listed(out) if out and scatters else out, control=None)
    description = describe_forward(operands, extra, on_gpu, layer, epilogue, scaled)
    problem, written = description.problem, out.shape[0] if out and scatters else 0
    extras = problem.extras._replace(gathered_from=gathers * input.shape[0], scattered_to=written)
    return description._replace(problem=replace(problem, extras=extras))


def describe_input_gradient(
    operands: Operands, extra: ExtraOperands, on_gpu: bool, layer: Layer, input_shape: Shape, channels_last: bool
) -> Description:
    """`operands.input` is the output's gradient. A mask of twice the input's height and width un-pools."""
    output, extras = _masked(tuple(input_shape), extra, channels_last, scaled=False)
    problem = _problem(operands, _layout(output, layer.rank), layer, not layer.transposed)
    return Description(replace(problem, extras=extras), output, plan=layer.plan, direction="input_gradient")


def describe_masked_input_gradient(
    operands: Operands, extra: ExtraOperands, on_gpu: bool, layer: Layer, input_shape: Shape, channels_last: bool
) -> Description:
    """The mask is the 2-D layer's own, which the output's gradient has yet to pass."""
    assert extra.mask
    description = describe_input_gradient(operands, ExtraOperands(), on_gpu, layer, input_shape, channels_last)
    input_mask = Pair(*masked_shape(operands.input.shape, extra.mask.shape)[2:])
    return description._replace(problem=replace(description.problem, input_mask=input_mask))


def describe_weight_gradient(
    operands: Operands,
    extra: ExtraOperands,
    on_gpu: bool,
    layer: Layer,
    weight_shape: Shape,
    channels_last: bool,
    wide: bool = False,
    sums: Dtype | None = None,
) -> Description:
    """`operands.input` is the fine activation, and `operands.weight` the coarse one. A `wide` result is float32.

    `sums` asks for the totals of the coarse channels too, from a kernel that has them at no cost.
    """
    weight = dense(tuple(weight_shape), layer.rank, channels_last)
    problem = _problem(operands._replace(weight=weight), _layout(operands.weight, layer.rank), layer, False)
    return Description(
        replace(
            problem,
            form=Form.weight_gradient,
            extras=Extras(wide=wide, float_channels=sums not in (None, operands.dtype)),
        ),
        weight,
        plan=layer.plan,
        direction="weight_gradient",
        channel_sums=sums is not None,
    )


def describe_pointwise_gradient(
    operands: Operands,
    extra: ExtraOperands,
    on_gpu: bool,
    channels_last: bool,
    scaled: bool,
    values: bool,
    channel_sums: bool,
    float_sums: bool,
    activation: str | None = None,
) -> Description:
    """With an activation, `operands.weight` holds the values that went into it."""
    output, extras = _masked(operands.input.shape, extra, channels_last, scaled)
    rank = len(output.shape) - 2
    if float_sums and operands.dtype.bytes == 2:
        extras = extras._replace(float_channels=True)
    if activation:
        extras = extras._replace(keep=Keep.saved, kept=_layout(operands.weight, rank))
    if extra.scale and extra.scale.wide != extras.float_channels:
        raise TypeError("scale must have the dtype of the sums")
    problem = Problem(
        operands.dtype,
        _layout(operands.input, rank),
        Layout.of((output.shape[1], 1), (0, 0)),
        _layout(output, rank),
        bias_stride=int(channel_sums),
        activation=Activation[activation or "none"],
        extras=extras,
        linear=not rank,
    )
    planner = partial(pointwise_plan, problem, float_input=False, channel_sums=channel_sums)
    return Description(problem, output if values else None, planner=planner, channel_sums=channel_sums)


def sums_of(problem: Problem) -> Problem | None:
    """The problem that stores the sums unrounded, for a second pass to apply the epilogue."""
    if problem.form is Form.weight_gradient or problem.extras.second or problem.mixed:
        return None
    size = (*problem.output.size[:2], *problem.pixels)
    sums = dense(size, len(problem.pixels), channels_last=problem.output.stride.c == 1)
    layout, extras = Layout.of(sums.shape, sums.strides), Extras(wide=problem.dtype.bytes == 2)
    return replace(problem, output=layout, bias_stride=0, pool=1, activation=Activation.none, extras=extras)


def _problem(operands: Operands, output: Layout, layer: Layer, transposed: bool) -> Problem:
    """With `transposed`, the weight's first dimension holds the input channels."""
    weight = batched(operands.weight, layer.rank)
    steps = steps_of(layer, weight.shape) if layer.rank else None
    groups = steps.groups if steps else 1
    (first, second, *taps), (first_step, second_step, *tap_steps) = weight.shape, weight.strides
    group_stride = first // groups * first_step * (groups > 1)
    if transposed:
        first, second = second * groups, first // groups
        first_step, second_step = group_stride if first == groups else second_step, first_step
    problem = Problem(
        operands.dtype,
        _layout(operands.input, layer.rank),
        Layout.of((first, second, *taps), (first_step, second_step, *tap_steps), weight.aligned),
        output,
        form=Form.transposed if transposed else Form.forward,
        groups=groups,
        group_stride=group_stride,
        tf32=bool(layer.tf32) and operands.dtype is Dtype.float32,
        linear=not layer.rank,
    )
    if not steps:
        return problem
    return replace(
        problem, stride=triple(steps.stride, 1), padding=triple(steps.padding, 0), dilation=triple(steps.dilation, 1)
    )


def _is_linear_in_effect(problem: Problem) -> bool:
    """Whether it is a 1×1 filter on images of one pixel, as in squeeze-and-excitation."""
    single = (problem.input.size.pixels.volume, problem.output.size.pixels.volume, problem.filter.volume) == (1, 1, 1)
    plain = problem.plain and problem.groups == 1 and not any(problem.padding)
    return single and plain and problem.stride.volume == 1 and not problem.linear


def _as_row(images: Layout) -> Layout:
    return Layout.of((1, images.size.c, images.size.n), (0, images.stride.c, images.stride.n), images.aligned)


def masked_shape(shape: Shape, mask: Shape | None) -> Shape:
    """What a gradient becomes behind a mask, which un-pools it if it is the larger."""
    if mask is None or mask == mask_shape(shape):
        return shape
    unpooled = (*shape[:2], *mask[1:-1])
    if len(shape) != 4 or mask != mask_shape(unpooled) or shape[2:] != tuple(side // 2 for side in unpooled[2:]):
        raise ValueError(f"mask has shape {mask}, which does not belong to a gradient of shape {shape}")
    return unpooled


def _masked(shape: Shape, extra: ExtraOperands, channels_last: bool, scaled: bool) -> tuple[Operand, Extras]:
    rank = len(shape) - 2
    output = extra.out or dense(masked_shape(shape, extra.mask and extra.mask.shape), rank, channels_last)
    if extra.residual and extra.residual.wide:
        raise TypeError("residual must have the gradient's dtype")
    return output, Extras(
        scaled=scaled or extra.scale is not None,
        float_channels=bool(extra.scale and extra.scale.wide),
        mask=Mask.none if not extra.mask else Mask.apply if output.shape == shape else Mask.unpool,
        residual=extra.residual and _layout(broadcast("residual", extra.residual, output.shape), rank),
        scale_stride=step_of(extra.scale),
    )


def _layout(activation: Operand, rank: int) -> Layout:
    """The rows of a linear layer become one row of pixels."""
    shape, strides, aligned, _ = batched(activation, rank)
    if not rank:
        shape, strides = (1, *reversed(shape)), (0, *reversed(strides))
    return Layout.of(shape, strides, aligned)


def triple(values: Shape, missing: int) -> Triple:
    return Triple(*(missing, missing, missing, *values)[-3:])


def step_of(vector: Operand | None) -> int:
    return vector.strides[0] if vector and vector.shape not in ((), (1,)) else 0
