"""What a call should return, and operands that make the answer exact."""

from contextlib import contextmanager

import torch
import torch.nn.functional as F

import vggkernels as vk
from vggkernels import runtime
from vggkernels.planner.plans import DirectPlan
from vggkernels.planner.registry import candidates
from vggkernels.planner.sm90.tiled.plan import TiledPlan

PRECISIONS = {"fp16": torch.float16, "bf16": torch.bfloat16, "tf32": torch.float32, "fp32": torch.float32}
ERROR_LIMITS = {"fp16": 4e-4, "bf16": 3e-3, "tf32": 5e-4, "fp32": 1e-6}
LAYOUTS = {"nchw": torch.contiguous_format, "nhwc": torch.channels_last}


@contextmanager
def following(precision):
    flags = (torch.backends.cudnn.conv, torch.backends.cuda.matmul)
    before = [flag.fp32_precision for flag in flags]
    for flag in flags:
        flag.fp32_precision = "tf32" if precision == "tf32" else "ieee"
    try:
        yield
    finally:
        for flag, value in zip(flags, before, strict=True):
            flag.fp32_precision = value


@contextmanager
def poisoned():
    """Fresh outputs start as NaN, and fresh workspaces as 0xff, which is NaN too."""
    torch._C._set_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(False)


def placed(tensor, dtype, device, layout="nchw"):
    return tensor.to(device, dtype, memory_format=LAYOUTS[layout if tensor.dim() == 4 else "nchw"])


def integers(shape, dtype=torch.float32, device="cpu", layout="nchw"):
    """Every precision multiplies and adds these exactly."""
    return placed(torch.randint(-3, 4, shape), dtype, device, layout)


def layer(input_shape, outputs, dtype=torch.float32, device="cpu", layout="nchw", make=integers):
    """Input, weight and bias of a 3×3 convolution or, for two dimensions, of a linear layer."""
    weight_shape = (outputs, input_shape[1], 3, 3)[: len(input_shape)]
    return [make(shape, dtype, device, layout) for shape in (input_shape, weight_shape, (outputs,))]


def random_geometry(rng, dtype, device, layouts, inputs, outputs, pool):
    def pair(*choices):
        return rng.choice(choices), rng.choice(choices)

    taps = rng.choice([(1, 1), (3, 3), pair(1, 2, 3, 5)]) if inputs < 130 else pair(1, 1, 2)
    options = {"stride": pair(1, 1, 1, 2, 3), "padding": pair(0, 1, 3), "dilation": pair(1, 1, 2)}
    image = [
        max(1, (rng.choice((2, 3, 7, 9, 14, 19)) - 1) * stride + (tap - 1) * dilation + 1 - 2 * padding)
        for tap, stride, padding, dilation in zip(taps, *options.values(), strict=True)
    ]
    x = integers((rng.choice((1, 2, 3)), inputs, *image), dtype, device, layouts[0])
    w = integers((outputs, inputs, *taps), dtype, device, layouts[1])
    operands = [x, w, integers((outputs,), dtype, device)][: rng.choice((2, 3))]
    return operands, options | {"activation": rng.choice([None, "relu"]), "pool": pool}


def normals(shape, dtype=torch.float32, device="cpu", layout="nchw"):
    return placed(torch.randn(shape), dtype, device, layout)


def ours(input, weight, bias=None, **options):
    with poisoned():
        return (vk.conv2d if weight.dim() == 4 else vk.linear)(input, weight, bias, **options)


def float64(input, weight, bias=None, *, activation=None, pool=None, **geometry):
    operands = [None if tensor is None else tensor.detach().cpu().double() for tensor in (input, weight, bias)]
    result = (F.conv2d if weight.dim() == 4 else F.linear)(*operands, **geometry)
    result = result.relu() if activation else result
    return F.max_pool2d(result, pool) if pool else result


def assert_same(got, want, label=""):
    """Equal after one rounding of the exact answer, with NaN in the same places."""
    torch.testing.assert_close(
        got.cpu(), want.cpu().to(got.dtype), rtol=0, atol=0, equal_nan=True, msg=lambda text: f"{label}\n{text}"
    )


def error(got, want):
    return ((got.cpu().double() - want).norm() / want.norm()).item()


def kind_of(plan):
    if isinstance(plan, TiledPlan):
        return plan.loading.loader.name, plan.loading.pack_input, plan.ranks > 1
    return type(plan).__name__


def every_kernel(*operands, **options):
    """(plan, result) for the best plan of each kind that can take the call, not only for the one chosen."""
    best = {}

    def survey(problem, machine):
        for plan in sorted(candidates(problem, machine), key=lambda plan: plan.nanoseconds(problem, machine)):
            best.setdefault(kind_of(plan), plan)
        return DirectPlan()

    with runtime.choosing(survey):
        ours(*operands, **options)
    results = []
    for plan in best.values():
        with runtime.choosing(lambda *_, plan=plan: plan):
            results.append((plan, ours(*operands, **options)))
    return results


def check_exact(*operands, **options):
    """Checks the default call, and returns the plan that ran."""
    with runtime.recording() as plans:
        got = ours(*operands, **options)
    assert_same(got, float64(*operands, **options), plans[0])
    return plans[0]


def check_every_kernel(*operands, **options):
    want = float64(*operands, **options)
    for plan, got in every_kernel(*operands, **options):
        assert_same(got, want, plan)
