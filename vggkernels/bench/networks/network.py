"""A whole network, checked and timed in eager PyTorch, under `torch.compile` and accelerated."""

from __future__ import annotations

import argparse
import copy
import math
import re
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import vggkernels as vk
from vggkernels.bench.errors import StudyError
from vggkernels.bench.files import Format
from vggkernels.bench.inputs import options
from vggkernels.bench.layers import EVERY_PRECISION, FP8, LAYOUTS
from vggkernels.bench.measuring import hardware, switches
from vggkernels.bench.measuring.memory import allocating, require_room
from vggkernels.bench.networks import models
from vggkernels.bench.networks.layer_times import LayerRow, layer_rows
from vggkernels.bench.records import Environment
from vggkernels.runtime import timing

EAGER, COMPILED, ACCELERATED = "eager", "torch.compile", "vk.accelerate"
BURST_CALLS = 10
CHECKED_IMAGES = 2  # against float64
# Ours may have this many times eager PyTorch's error, or fp32's rounding error over a deep network.
ERROR_FACTOR, ERROR_FLOOR = 2, 1e-5
# Random weights say little of quality, so FP8's limits only catch nonsense. On autoencoder_kl, stock PyTorch errs by
# 0.30 when the blocks' operands are rounded to FP8, which is 6.4 times its error in bf16.
FP8_ERROR_FACTOR, FP8_ERROR_FLOOR = 8, 0.3

Step = Callable[..., Tensor]
Images = tuple[Tensor, ...]


@dataclass(frozen=True)
class Request:
    name: str
    batch: int
    size: int
    precision: str
    layout: str
    backward: bool
    compile: bool
    seconds: float
    seed: int
    shape: tuple[int, ...] | None = None  # of one input, in place of a square image
    train: bool = False  # in train mode, and in 16 bits under autocast. It comes with `backward`

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self.batch, *(self.shape or models.image_shape(self.name, self.size))

    @property
    def dtype(self) -> torch.dtype:
        return EVERY_PRECISION[self.precision].result

    @property
    def in_fp8(self) -> bool:
        return self.precision == FP8.name

    @property
    def autocast(self) -> torch.dtype | None:
        return self.dtype if self.train and self.dtype.itemsize == 2 else None

    @property
    def sides(self) -> str:
        return "×".join(map(str, self.shape or (self.size, self.size)))

    def __str__(self) -> str:
        return f"{self.name} at batch {self.batch} and size {self.sides if self.shape else self.size}"


@dataclass(frozen=True)
class Contender:
    name: str
    first_call_s: float
    burst_us: float
    sustained_us: float
    peak_bytes: int | None  # beyond the weights and the input; None on the host
    error: float | None  # None if the output is not finite


@dataclass(frozen=True)
class Result:
    request: Request
    environment: Environment
    contenders: list[Contender]  # eager first, and ours last
    layers: list[LayerRow]

    @property
    def agrees(self) -> bool:
        eager, ours = self.contenders[0].error, self.contenders[-1].error
        factor, floor = (FP8_ERROR_FACTOR, FP8_ERROR_FLOOR) if self.request.in_fp8 else (ERROR_FACTOR, ERROR_FLOOR)
        return eager is None or (ours is not None and ours <= max(factor * eager, floor))


@dataclass(frozen=True)
class Networks:
    date: str
    results: list[Result]


NETWORK = Format("vggkernels-network", 1, "network", Result)
NETWORKS = Format("vggkernels-networks", 1, "networks", Networks)


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(layers=None)
    explanation = "a classification model of torchvision, such as vgg16; lpips, autoencoder_kl, wan_decoder or unet2d; "
    explanation += "or the import path of your own model, or of a function or class that makes it: package.module:name"
    parser.add_argument("name", help=explanation)
    parser.add_argument("-b", "--batch", type=options.whole_number, default=1, metavar="N", help="(default: 1)")
    parser.add_argument(
        "--size", type=options.whole_number, default=224, metavar="N", help="of an image (default: 224)"
    )
    parser.add_argument("--shape", type=_shape, help="of one input that is no square image, such as 4x64x64")
    explanation = "tf32 is PyTorch's default: TF32 convolutions and fp32 linear layers. "
    explanation += "fp8 is a bf16 model that vk.accelerate may run in FP8 (default: tf32)"
    parser.add_argument("--precision", type=str.lower, choices=EVERY_PRECISION, default="tf32", help=explanation)
    parser.add_argument("--layout", type=str.upper, choices=LAYOUTS, default="NCHW", help="(default: NCHW)")
    parser.add_argument("--backward", action="store_true", help="add the weights' gradients, or for lpips an image's")
    parser.add_argument("--train", action="store_true", help="the same in train mode, and in 16 bits under autocast")
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile, which takes long to start")
    parser.add_argument("--seconds", type=float, default=2.0, metavar="S", help="of sustained load (default: 2)")
    options.add_seed_option(parser)


def _shape(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"0*[1-9]\d{0,8}([x×,]0*[1-9]\d{0,8}){0,3}", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not one to four positive numbers, such as 4x64x64")
    return tuple(map(int, re.findall(r"\d+", text)))


def request_from(given: argparse.Namespace) -> Request:
    for name in ("batch", "size", "seconds"):
        if not 0 < getattr(given, name) < 2**31:
            raise StudyError(f"--{name} must be positive and under 2^31, not {getattr(given, name)}")
    name = given.name if models.is_path(given.name) else given.name.lower()
    if not models.is_path(name) and name not in (names := models.names()):
        raise StudyError(
            f"unknown network {given.name!r}: give an import path as package.module:name, or one of {', '.join(names)}"
        )
    if given.train and name == models.LPIPS:
        raise StudyError("lpips is a frozen loss, so it takes --backward and not --train")
    if given.precision == FP8.name and (given.train or given.backward):
        raise StudyError("--precision fp8 is for inference, so it takes neither --backward nor --train")
    work = (given.batch, given.size, given.precision, given.layout, given.backward or given.train)
    # On the host, torch.compile would take minutes for nothing.
    compiles = not given.no_compile and hardware.device().type == "cuda"
    return Request(name, *work, compiles, given.seconds, given.seed, given.shape, given.train)


def measure(request: Request, say: Callable[[str], None], each_layer: bool = True) -> Result:
    """Convolutions are autotuned, as a user who cares for speed would have them."""
    device = hardware.device()
    if device.type == "cpu":
        say(f"No GPU: {hardware.why_no_gpu()}. On the host every layer stays with PyTorch.")
    with (
        allocating(request),
        switches.computing_in(EVERY_PRECISION[request.precision]),
        switches.changed(torch.backends.cuda.matmul, "fp32_precision", "ieee"),
    ):
        torch.compiler.reset()  # captures of earlier networks count towards Dynamo's limit
        model, images, exact = _prepare(request, device)
        fast = vk.accelerate(copy.deepcopy(model), precision=FP8.name if request.in_fp8 else None)
        modules: dict[str, Any] = {EAGER: model, COMPILED: None, ACCELERATED: fast}
        modules[COMPILED] = torch.compile(model, dynamic=False) if request.compile else None
        with switches.changed(torch.backends.cudnn, "benchmark", True):
            steps = {
                name: partial(models.step, module, request.backward, autocast=request.autocast)
                for name, module in modules.items()
                if module is not None
            }
            contenders = _race(steps, images, exact, request.seconds, say)
            layers = []
            if each_layer and not request.train:
                say("Timing each layer")
                layers = layer_rows(modules[ACCELERATED], images)
    return Result(request, hardware.environment(device), contenders, layers)


def _prepare(request: Request, device: torch.device) -> tuple[nn.Module, Images, Tensor]:
    """The model, its inputs, and its float64 result for the first few images."""
    torch.manual_seed(request.seed)
    dtype = torch.float32 if request.train else request.dtype
    count = models.input_count(request.name)
    model, shape = models.build(request.name).to(device), request.input_shape

    def placed(tensor: Tensor) -> Tensor:
        layouts = {4: torch.channels_last, 5: torch.channels_last_3d} if request.layout == "NHWC" else {}
        return tensor.to(memory_format=layouts.get(tensor.dim(), torch.preserve_format))

    try:
        with allocating(request):
            if device.type == "cpu":  # the host's kernel may kill a process where a GPU would refuse an allocation
                require_room(request, _bytes_needed(model, request, shape), device)
            images = tuple(placed(torch.randn(shape, device=device).to(dtype)) for _ in range(count))
            if request.train:
                models.train(model)
            elif not models.is_path(request.name):
                models.calibrate(model, (max(request.batch, CHECKED_IMAGES), *shape[1:]), device)
            for tensor in (*model.to(dtype).parameters(), *model.buffers()):
                tensor.data = placed(tensor.data)
            few = (each[: None if _mixes_images(model) else CHECKED_IMAGES].double() for each in images)
            exact = models.step(copy.deepcopy(model).double(), request.backward and count > 1, *few)
        return model, images, exact[:CHECKED_IMAGES]
    except (RuntimeError, AssertionError, TypeError, ValueError) as error:  # torchvision asserts an image's size
        size = request.sides if request.shape else request.size
        raise StudyError(f"{request.name} cannot take {request.batch} images of size {size}: {error}") from error


def _mixes_images(model: nn.Module) -> bool:
    return any(each.training and isinstance(each, models.BATCH_NORMS) for each in model.modules())


def _bytes_needed(model: nn.Module, request: Request, shape: tuple[int, ...]) -> int:
    """An estimate from a pass over shapes alone. A backward pass keeps every activation, and a forward pass a few."""
    dtype, count = request.dtype, models.input_count(request.name)
    sizes, outline = [count * math.prod(shape)], copy.deepcopy(model).to("meta", dtype)
    for layer in outline.modules():
        if isinstance(layer, nn.Conv1d | nn.Conv2d | nn.Conv3d | nn.Linear):
            layer.register_forward_hook(lambda _, __, output: sizes.append(output.numel()))
    # The real pass words a refused shape better, and some models cannot run on shapes alone.
    with torch.no_grad(), suppress(RuntimeError, AssertionError, TypeError, ValueError):
        outline(*[torch.empty(shape, dtype=dtype, device="meta")] * count)
    activations = sizes[0] + (2 * sum(sizes) if request.backward else 3 * max(sizes))
    weights = sum(weight.numel() for weight in model.parameters())
    timed = dtype.itemsize * (activations + weights * (3 if request.backward else 1))
    checked = torch.float64.itemsize * (activations * min(CHECKED_IMAGES, request.batch) // request.batch + weights)
    return max(timed, checked)


def _race(
    steps: Mapping[str, Step], images: Images, exact: Tensor, seconds: float, say: Callable[[str], None]
) -> list[Contender]:
    """Under sustained load a card lowers its clocks."""
    sets, first_calls, errors = [images], {}, {}
    for name, step in steps.items():
        say(f"Starting {name}")
        began = time.perf_counter()
        error = float((step(*images)[:CHECKED_IMAGES] - exact).norm() / exact.norm().clamp(min=1e-300))
        first_calls[name], errors[name] = round(time.perf_counter() - began, 2), error if math.isfinite(error) else None
    contenders, rested = [], bursts(steps, images)
    for name, step in steps.items():
        say(f"Loading the device with {name} for {seconds:g} s")
        half = timing.wall_timer(step, sets, math.ceil(seconds * 1e6 / 2 / rested[name].median_us))
        half()
        times = first_calls[name], rested[name].median_us, round(half(), 3)
        contenders.append(Contender(name, *times, _peak_bytes(step, images), errors[name]))
    return contenders


def bursts(steps: Mapping[str, Step], images: Images) -> dict[str, timing.Timing]:
    """A burst is a few calls after a rest."""
    calls = BURST_CALLS if images[0].is_cuda else 1
    return timing.race({name: _rested(timing.wall_timer(step, [images], calls)) for name, step in steps.items()})


def _rested(timer: timing.Timer) -> timing.Timer:
    def sample() -> float:
        time.sleep(timing.REST_SECONDS)
        return timer()

    return sample


def _peak_bytes(step: Step, images: Images) -> int | None:
    if not images[0].is_cuda:
        return None
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step(*images)
    return torch.cuda.max_memory_allocated() - before
