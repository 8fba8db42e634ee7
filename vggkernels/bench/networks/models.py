"""The networks that the `network` command knows, with random weights, and one step of each."""

from __future__ import annotations

import importlib
import warnings
from typing import Any

import torch
from torch import Tensor

from vggkernels._torch import tree_leaves
from vggkernels.bench.errors import StudyError

LPIPS = "lpips"  # the perceptual loss on VGG16, from the package of that name
AUTOENCODER = "autoencoder_kl"  # Stable Diffusion's, from diffusers: it encodes an image and decodes it again
AUTOENCODER_WIDTHS = (128, 256, 512, 512)


def names() -> list[str]:
    models = _imported("torchvision.models", "a torchvision that matches this PyTorch")
    return [*models.list_models(models), LPIPS, AUTOENCODER]


def build(name: str) -> Any:
    if name == AUTOENCODER:
        down, up = ((block,) * len(AUTOENCODER_WIDTHS) for block in ("DownEncoderBlock2D", "UpDecoderBlock2D"))
        diffusers = _imported("diffusers", "the diffusers package")
        return diffusers.AutoencoderKL(3, 3, down, up, AUTOENCODER_WIDTHS, layers_per_block=2).eval()
    if name != LPIPS:
        return importlib.import_module("torchvision.models").get_model(name).eval()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # it calls torchvision with old keywords
        return _imported(LPIPS, "the lpips package").LPIPS(net="vgg", pnet_rand=True, verbose=False)


def input_count(name: str) -> int:
    return 2 if name == LPIPS else 1


def step(module: Any, backward: bool, *images: Tensor) -> Tensor:
    """Returns what is checked: the output, or a loss's gradient at the first of its two images."""
    to_image = backward and len(images) > 1
    first = images[0].detach().requires_grad_() if to_image else images[0]
    with torch.set_grad_enabled(backward):
        output: Tensor = tree_leaves(module(first, *images[1:]))[0]
    if to_image:
        return torch.autograd.grad(output.sum(), first)[0]
    if backward:
        torch.autograd.grad(output.float().square().mean(), list(module.parameters()), allow_unused=True)
    return output.detach()


def _imported(module: str, what: str) -> Any:
    try:
        return importlib.import_module(module)
    except (ImportError, RuntimeError) as error:
        raise StudyError(f"this command needs {what}: {error}") from error
