"""What FP8 gains in time and costs in quality, when a trained autoencoder decodes real pictures."""

from __future__ import annotations

import copy
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import vggkernels as vk
from vggkernels.bench.errors import StudyError
from vggkernels.bench.files import Format
from vggkernels.bench.layers import FP8, PRECISIONS
from vggkernels.bench.measuring import switches
from vggkernels.bench.networks.models import imported
from vggkernels.bench.networks.network import bursts
from vggkernels.bench.records import Environment

MODEL = "stabilityai/sd-vae-ft-mse"
PICTURES = ("astronaut", "cat", "coffee", "page", "grass")  # scikit-image's
SIDE = 512  # the model's own
LEAST_DECIBELS = 40
EXACT, EAGER, IN_BF16, IN_FP8 = "float32", "eager in bf16", "vk.accelerate in bf16", "vk.accelerate in FP8"

Pictures = dict[str, Tensor]  # by name, with values from 0 to 1


@dataclass(frozen=True)
class Decoder:
    name: str
    burst_us: float
    decibels: dict[str, float]  # each picture's peak signal-to-noise ratio against its float32 decode

    def __str__(self) -> str:
        qualities = ", ".join(f"{picture} {value} dB" for picture, value in self.decibels.items())
        return f"{self.name}: {self.burst_us:,.0f} µs; {qualities}"


@dataclass(frozen=True)
class Decodes:
    date: str
    environment: Environment
    decoders: list[Decoder]


DECODES = Format("vggkernels-decodes", 1, "decodes", Decodes)


def load(source: str) -> Any:
    try:
        return imported("diffusers", "the diffusers package").AutoencoderKL.from_pretrained(source).eval()
    except (OSError, ValueError) as error:
        raise StudyError(f"cannot load an autoencoder from {source!r}: {error}") from error


def picture(name: str, side: int) -> Tensor:
    """Its central square, as a batch of one with values from -1 to 1."""
    pixels = torch.tensor(getattr(imported("skimage.data", "scikit-image"), name)())
    pixels = (pixels.movedim(-1, 0) if pixels.dim() == 3 else pixels.expand(3, -1, -1)) / 127.5 - 1
    least = min(pixels.shape[1:])
    top, left = ((each - least) // 2 for each in pixels.shape[1:])
    square = pixels[None, :, top : top + least, left : left + least]
    return F.interpolate(square, side, mode="bicubic", antialias=True).clamp(-1, 1)


@torch.no_grad()
def measure(autoencoder: Any, side: int, device: torch.device) -> tuple[list[Decoder], dict[str, Pictures]]:
    """The figures of each way to decode, and its pictures. The encoder always runs in full float32."""
    with switches.computing_in(PRECISIONS["fp32"]):
        encode = autoencoder.to(device).encode
        latents = {name: encode(picture(name, side).to(device)).latent_dist.mode() for name in PICTURES}
        pictures = {EXACT: _decoded(autoencoder, latents)}
    latents = {name: each.bfloat16() for name, each in latents.items()}
    models = {name: copy.deepcopy(autoencoder).bfloat16() for name in (EAGER, IN_BF16, IN_FP8)}
    vk.accelerate(models[IN_BF16])
    vk.accelerate(models[IN_FP8], precision=FP8.name)
    with switches.changed(torch.backends.cudnn, "benchmark", True):
        pictures |= {name: _decoded(model, latents) for name, model in models.items()}
        times = bursts({name: model.decode for name, model in models.items()}, (latents[PICTURES[0]],))
    qualities = {
        name: {each: _decibels(pictures[name][each], pictures[EXACT][each]) for each in PICTURES} for name in models
    }
    return [Decoder(name, times[name].median_us, qualities[name]) for name in models], pictures


def _decoded(autoencoder: Any, latents: Mapping[str, Tensor]) -> Pictures:
    return {
        name: (autoencoder.decode(each).sample[0].float().cpu() / 2 + 0.5).clamp(0, 1) for name, each in latents.items()
    }


def _decibels(got: Tensor, want: Tensor) -> float:
    return round(-10 * math.log10(F.mse_loss(got, want)), 1)
