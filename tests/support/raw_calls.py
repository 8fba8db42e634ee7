"""Seeded random problems of every form and epilogue, launched on a given plan and checked against float64."""

import math
from dataclasses import dataclass, field, replace

import torch
import torch.nn.functional as F
from oracle import assert_same
from reference import pytorchs

from vggkernels import runtime
from vggkernels.planner.problem import Activation, Dtype, Extras, Form, Keep, Layout, Mask, Problem, Triple

DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
LAYOUTS = ("planes", "pixels", "cropped planes", "cropped pixels")
POISON = 0xA5  # of mask bytes
EXACT = (Activation.none, Activation.relu, Activation.leaky_relu, Activation.prelu, Activation.relu6)  # on integers
KEEPS = (Keep.nothing, Keep.before, Keep.after)


def laid_out(values, layout, dtype, device):
    """A 5-D copy of `values`, with the channels ("pixels") or the columns ("planes") adjacent."""
    if layout == "broadcast":
        return values[:1, :1, :1, :1, :1].to(device, dtype).expand(values.shape)
    order = (0, 2, 3, 4, 1) if layout.endswith("pixels") else (0, 1, 2, 3, 4)
    margin = int(layout.startswith("cropped"))
    whole = torch.full([values.shape[axis] + margin for axis in order], math.nan, dtype=dtype, device=device)
    view = whole[(slice(margin, None),) * 5].permute([order.index(axis) for axis in range(5)])
    return view.copy_(values)


def layout_of(tensor):
    return None if tensor is None else Layout.of(tuple(tensor.shape), tensor.stride(), address(tensor) % 16 == 0)


def address(tensor):
    return 0 if tensor is None else tensor.data_ptr()


def small(*shape):
    return torch.randint(-3, 4, shape).double()


def packed(passes, wins):
    """Mask bytes from two boolean tensors in PyTorch's order."""
    quads = [
        F.pad(bits.movedim(1, -1).long(), (0, -bits.shape[1] % 4)).unflatten(-1, (-1, 4)) for bits in (passes, wins)
    ]
    return (torch.cat(quads, -1) << torch.arange(8)).sum(-1).to(torch.uint8)


@dataclass
class Epilogue:
    activation: Activation = Activation.none
    bias: bool = False
    scaled: bool = False
    residual: bool = False
    wide: bool = False
    float_channels: bool = False
    pool: int = 1
    keep: Keep = Keep.nothing
    mask: Mask = Mask.none
    odd: tuple = (0, 0)  # rows and columns of an un-pooled output that are in no window

    @classmethod
    def draw(cls, rng, dtype, windows=True):
        narrow = dtype.itemsize == 2
        coin = lambda: rng.random() < 0.4  # noqa: E731
        drawn = cls(rng.choice([*Activation, *EXACT]), coin(), coin(), coin(), narrow and coin(), narrow and coin())
        if windows:
            drawn.mask = rng.choice(list(Mask))
            if drawn.mask in (Mask.apply, Mask.unpool):
                drawn.activation, drawn.odd = Activation.none, (rng.randrange(2), rng.randrange(2))
            else:
                drawn.pool, drawn.keep = rng.choice((1, 2)), rng.choice(KEEPS)
        return drawn


@dataclass
class Call:
    """One launch. Its `check` compares everything that was written with the definition in csrc/common/problem.h."""

    problem: Problem
    operands: list  # input, weight, bias, output
    extras: list = field(default_factory=lambda: [None] * 5)  # scale, residual, slopes, kept, mask
    factors: tuple = (1.0, 1.0, 0.0)  # alpha, beta, slope
    expected: list = field(default_factory=list)  # (tensor, its values)
    weight_offset: int = 0  # in bytes, to a flipped filter's first tap
    second: torch.Tensor | None = None

    @property
    def device(self):
        return self.operands[0].device

    def launcher(self, plan):
        on_host = self.device.type == "cpu"
        launch = getattr(runtime._C, plan.kernel)(plan, self.problem, runtime._C.HOST if on_host else self.device.index)
        workspace = torch.full((plan.workspace_bytes,), 0xFF, dtype=torch.uint8, device=self.device)
        input, weight, bias, output = map(address, self.operands)
        extras = (*map(address, self.extras), address(self.second), 0, *self.factors)

        def run():
            stream = 0 if on_host else torch.cuda.current_stream().cuda_stream
            launch.start(input, weight + self.weight_offset, bias, output, address(workspace), stream, True, 2, extras)

        return run

    def check(self, plan):
        for tensor, _ in self.expected:
            tensor.fill_(POISON if tensor.dtype == torch.uint8 else math.nan)
        self.launcher(plan)()
        for tensor, values in self.expected:
            label = f"{plan} on {self.problem}"
            if self.problem.activation in EXACT:
                assert_same(tensor, values, label)
            elif tensor.is_floating_point():
                torch.testing.assert_close(
                    tensor.cpu(), values.to(tensor.dtype), msg=lambda text, label=label: label + text
                )


def finished(sums, epilogue, dtype, device, layouts, input, weight, **geometry):
    """The call that applies `epilogue` to `sums`. `layouts` are the output's, the residual's and the kept values'."""
    out_dtype = torch.float32 if epilogue.wide else dtype
    channel_dtype = torch.float32 if epilogue.float_channels else dtype
    n, channels, depth, height, width = sums.shape
    masked = epilogue.mask in (Mask.apply, Mask.unpool)
    unpooled = sums.shape
    if epilogue.mask is Mask.unpool:
        unpooled = (n, channels, depth, 2 * height + epilogue.odd[0], 2 * width + epilogue.odd[1])
    alpha, beta, slope = 0.5 if epilogue.scaled else 1.0, -2.0, 0.25
    scale, bias, slopes = small(3, channels, 1, 1, 1)
    residual = small(*unpooled) * epilogue.residual

    value = alpha * sums * (scale if epilogue.scaled else 1) + bias * epilogue.bias
    mask = kept = None
    if masked:
        result, mask = pointwise_gradient(value, beta * residual, epilogue)
    else:
        before = value + beta * residual
        after = activated(before, epilogue.activation, slopes if epilogue.activation is Activation.prelu else slope)
        result, mask = pooled(after.to(out_dtype).double(), epilogue)
        kept = {Keep.nothing: None, Keep.before: before, Keep.after: after}[epilogue.keep]

    def per_channel(values, wanted):
        return values.flatten().to(device, channel_dtype).repeat_interleave(2)[::2] if wanted else None

    output = laid_out(result, layouts[0], out_dtype, device)
    residual = laid_out(residual, layouts[1], out_dtype, device) if epilogue.residual else None
    kept_tensor = None if kept is None else laid_out(kept, layouts[2], out_dtype, device)
    mask_tensor = None if epilogue.mask is Mask.none else mask.to(device, copy=True).contiguous()
    flags = (epilogue.scaled, epilogue.wide, epilogue.float_channels, epilogue.keep, epilogue.mask)
    problem = Problem(
        Dtype[str(dtype).removeprefix("torch.")],
        layout_of(input),
        geometry.pop("weight_layout"),
        layout_of(output),
        bias_stride=2,
        pool=epilogue.pool,
        activation=epilogue.activation,
        extras=Extras(*flags, layout_of(residual), layout_of(kept_tensor), 2, 2),
        **geometry,
    )
    prelu = epilogue.activation is Activation.prelu
    expected = [(output, result), (kept_tensor, kept), (None if masked else mask_tensor, mask)]
    return Call(
        problem,
        [input, weight, per_channel(bias, epilogue.bias), output],
        [per_channel(scale, epilogue.scaled), residual, per_channel(slopes, prelu), kept_tensor, mask_tensor],
        (alpha, beta, slope),
        [(tensor, values) for tensor, values in expected if tensor is not None],
    )


def activated(values, activation, slope):
    if activation in (Activation.leaky_relu, Activation.prelu):
        return torch.where(values > 0, values, values * slope)
    return values if activation is Activation.none else pytorchs(activation.name)(values)


def pooled(values, epilogue):
    """The output, and the mask that goes with it."""
    passes, wins = ~(values <= 0), torch.zeros_like(values, dtype=torch.bool)
    if epilogue.pool == 1:
        return values, packed(passes, wins)
    result, winners = F.max_pool3d(values, (1, 2, 2), return_indices=True)
    wins = wins.flatten(2).scatter(2, winners.flatten(2), True).view(values.shape)
    mask = packed(passes, wins)
    if epilogue.keep is Keep.nothing:
        mask[:, :, 2 * result.shape[3] :] = mask[:, :, :, 2 * result.shape[4] :] = POISON
    return result, mask


def pointwise_gradient(values, residual, epilogue):
    """The output, and the random mask that gives it. Pixels in no window claim wins, which must not count."""
    passes, wins = torch.rand(2, *residual.shape) < 0.6
    if epilogue.mask is Mask.unpool:
        doubled = values.repeat_interleave(2, 3).repeat_interleave(2, 4)
        values = torch.where(wins, F.pad(doubled, (0, epilogue.odd[1], 0, epilogue.odd[0])), 0)
    return torch.where(passes, values + residual, 0), packed(passes, wins)


@dataclass
class Layer:
    """A convolution from fine to coarse pixels. Each form reads it in its own direction."""

    batch: int
    groups: int
    fine_width: int  # channels of one group
    coarse_width: int
    fine: tuple
    filter: tuple
    stride: tuple = (1, 1, 1)
    padding: tuple = (0, 0, 0)
    dilation: tuple = (1, 1, 1)
    flipped: bool = False

    @classmethod
    def draw(cls, rng, groups, widths, sides=range(2, 10), taps=(1, 2, 3, 3, 3, 5)):
        rank = rng.choice((1, 2, 2, 3))
        axes = [(1, 1, 1, 0, 1)] * (3 - rank)
        for _ in range(rank):
            filter, stride, dilation = rng.choice(taps), rng.choice((1, 1, 1, 2, 2, 3)), rng.choice((1, 1, 1, 2, 3))
            padding = rng.randrange(filter + 1)
            side = max(rng.choice(sides) // (2 if rank == 3 else 1), dilation * (filter - 1) + 1 - 2 * padding, 1)
            axes.append((side, filter, stride, padding, dilation))
        return cls(rng.randint(1, 3), groups, *widths, *zip(*axes, strict=True), flipped=rng.random() < 0.2)

    def call(self, form, dtype, device, layouts, epilogue=None, make=small):
        """`layouts` are the input's, the weight's, the output's, the residual's and the kept values'."""
        groups = self.groups
        fine = make(self.batch, groups * self.fine_width, *self.fine).requires_grad_()
        weight = make(groups * self.coarse_width, self.fine_width, *self.filter).requires_grad_()
        filters = weight.flip(2, 3, 4) if self.flipped else weight
        sums = F.conv3d(fine, filters, None, self.stride, self.padding, self.dilation, groups)
        coarse = make(*sums.shape)
        if form is not Form.forward:
            (sums,) = torch.autograd.grad(sums, fine if form is Form.transposed else weight, coarse)
        sums = sums.detach()
        input = laid_out(coarse if form is Form.transposed else fine.detach(), layouts[0], dtype, device)
        wide = form is Form.weight_gradient and bool(epilogue and epilogue.wide)
        weight = laid_out(weight.detach(), layouts[1], torch.float32 if wide else dtype, device)

        size, stride = list(weight.shape), list(weight.stride())
        group_stride = self.coarse_width * stride[0] * (groups > 1)
        if form is Form.transposed:
            size[:2], stride[:2] = (groups * self.fine_width, self.coarse_width), stride[1::-1]
        last_tap = sum((taps - 1) * step for taps, step in zip(size[2:], stride[2:], strict=True))
        offset = last_tap * weight.itemsize * self.flipped
        stride[2:] = [-step if self.flipped else step for step in stride[2:]]
        weight_layout = Layout.of(tuple(size), tuple(stride), (address(weight) + offset) % 16 == 0)
        geometry = {name: Triple(*getattr(self, name)) for name in ("stride", "padding", "dilation")}
        geometry |= {"form": form, "groups": groups, "group_stride": group_stride, "weight_layout": weight_layout}

        if form is Form.weight_gradient:
            call = finished(coarse, Epilogue(), dtype, device, layouts[2:], input, weight, **geometry)
            call.problem = replace(call.problem, extras=call.problem.extras._replace(wide=wide))
            call.expected = [(weight, sums)]
        else:
            epilogue = epilogue or Epilogue()
            if min(sums.shape[3:]) < epilogue.pool:
                epilogue.pool = 1
            call = finished(sums, epilogue, dtype, device, layouts[2:], input, weight, **geometry)
        call.weight_offset = offset
        return call


def pointwise_call(shape, epilogue, dtype, device, layouts, float_input=False, make=small):
    """`layouts` are the input's, the output's, the residual's and the kept values'."""
    input = laid_out(make(*shape), layouts[0], torch.float32 if float_input else dtype, device)
    unused = Layout.of((shape[1], 1), (1, 1))
    return finished(input.cpu().double(), epilogue, dtype, device, layouts[1:], input, None, weight_layout=unused)


def with_channel_sums(call, output=True):
    """The same call without a bias, which becomes the place of the sums."""
    tensor, values = call.expected[0]
    dtype = torch.float32 if call.problem.extras.float_channels else DTYPES[call.problem.dtype.value]
    call.operands[2] = torch.empty(values.shape[1], dtype=dtype, device=call.device)
    call.expected.append((call.operands[2], values.to(tensor.dtype).double().sum((0, 2, 3, 4))))
    if not output:
        call.operands[3], call.expected = None, call.expected[1:]
    return call


def with_bias_gradient(call, floats):
    """The same weight gradient, with a place for the sums of the output's gradient."""
    gradient = call.operands[3]
    call.problem = replace(call.problem, extras=call.problem.extras._replace(float_channels=floats))
    call.operands[2] = gradient.new_empty(gradient.shape[1], dtype=torch.float32 if floats else gradient.dtype)
    call.expected.append((call.operands[2], gradient.cpu().double().sum((0, 2, 3, 4))))
    return call
