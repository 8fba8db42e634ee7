"""Stock PyTorch's own error at a precision, as the limit for an accelerated model's."""

import copy
import statistics
from contextlib import nullcontext
from typing import NamedTuple

import torch
import torch.nn.functional as F
from models import outputs_and_gradients
from torch.overrides import TorchFunctionMode

DRAWS = 8  # of inputs
MARGIN = 3  # over PyTorch's error
TF32_ULP = 1 << 13  # in float32's bits


def to_tf32(tensor):
    """Rounds to nearest, and passes gradients through."""
    value = tensor.detach()
    return tensor + (((value.view(torch.int32) + TF32_ULP // 2) & -TF32_ULP).view(torch.float32) - value)


class RoundingToTf32(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function not in (F.conv2d, F.conv_transpose2d, F.linear):
            return function(*args, **kwargs or {})
        output = function(*map(to_tf32, args[:2]), *args[2:], **kwargs or {})
        if output.requires_grad:
            output.register_hook(to_tf32)
        return output


def at_nominal(precision):
    """PyTorch's flags only allow TF32: cuDNN keeps some layers in full fp32, and the CPU all. Here none is kept."""
    return RoundingToTf32() if precision == "tf32" else nullcontext()


def random_weights(output):
    """The same numbers in every dtype."""
    return torch.randn(output.shape, generator=torch.Generator().manual_seed(0)).bfloat16()


class Errors(NamedTuple):
    """Of one result, as shares of its norm in float64."""

    ours: float
    pytorch: float

    def within(self, floor):
        return self.ours <= max(MARGIN * self.pytorch, floor)

    def __str__(self):
        return f"ours {self.ours:.2e}, PyTorch's {self.pytorch:.2e}"


def relative_error(got, exact):
    return ((got.double() - exact).norm() / exact.norm().clamp(min=torch.finfo(torch.float32).tiny)).item()


def joined(tensors):
    return torch.cat([each.detach().flatten() for each in tensors])


def output_errors(ours, pytorch, exact):
    """Each argument has one tensor for each draw. They count as one, so that a few lucky numbers decide nothing."""
    return Errors(*(relative_error(joined(draws), joined(exact)) for draws in (ours, pytorch)))


def gradient_errors(ours, pytorch, exact):
    """A ReLU or a pool that flips on a rounding error moves a gradient by far more than that error.

    Flips strike either side in some draws, and a wrong gradient is wrong in all. So our best draw must match
    PyTorch's median one.
    """
    return Errors(min(map(relative_error, ours, exact)), statistics.median_high(map(relative_error, pytorch, exact)))


def errors_beside_pytorchs(fast, model, draws, precision, gather=list):
    """The outputs' `Errors`, and the gradients'. `gather` may join several results into one."""
    exact_model = copy.deepcopy(model).double()

    def results(module, inputs):
        return outputs_and_gradients(module, inputs, random_weights)

    ours = [results(fast, inputs) for inputs in draws]
    exact = [results(exact_model, [each.double() for each in inputs]) for inputs in draws]
    with at_nominal(precision):
        pytorch = [results(model, inputs) for inputs in draws]
    assert [each.stride() for each in ours[0][0]] == [each.stride() for each in pytorch[0][0]]
    assert [each is None for each in ours[0][1]] == [each is None for each in pytorch[0][1]]

    def by_result(side, part):
        return zip(*(gather([each for each in draw[part] if each is not None]) for draw in side), strict=True)

    return [
        [compare(*sides) for sides in zip(*(by_result(side, part) for side in (ours, pytorch, exact)), strict=True)]
        for part, compare in enumerate((output_errors, gradient_errors))
    ]
