"""The networks that the `network` command knows or imports, and one step of each."""

from __future__ import annotations

import copy
import importlib
import pkgutil
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from vggkernels._torch import tree_leaves
from vggkernels.bench.errors import StudyError

LPIPS = "lpips"  # the perceptual loss on VGG16, from the package of that name
AUTOENCODER = "autoencoder_kl"  # Stable Diffusion's, from diffusers: it encodes an image and decodes it again
VIDEO_DECODER = "wan_decoder"  # of diffusers' AutoencoderKLWan: it decodes two latent frames into five
UNET = "unet2d"  # diffusers' UNet2DModel as in DDPM, at one timestep
AUTOENCODER_WIDTHS, UNET_WIDTHS = (128, 256, 512, 512), (128, 128, 256, 256, 512, 512)
VIDEO_LATENT, VIDEO_SCALE = (16, 2), 8  # its channels and frames, and the pixels along a side of each latent one
BATCH_NORMS = nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d | nn.SyncBatchNorm
VANISHING = 1e-3  # outputs below this would underflow float16 on their way


class VideoDecoder(nn.Module):
    def __init__(self, autoencoder: Any) -> None:
        super().__init__()
        self.autoencoder = autoencoder

    def forward(self, latents: Tensor) -> Any:
        return self.autoencoder.decode(latents).sample


class Denoiser(nn.Module):
    def __init__(self, unet: Any) -> None:
        super().__init__()
        self.unet = unet

    def forward(self, images: Tensor) -> Any:
        return self.unet(images, 500).sample


def is_path(name: str) -> bool:
    return ":" in name


def names() -> list[str]:
    models = imported("torchvision.models", "a torchvision that matches this PyTorch")
    return [*models.list_models(models), LPIPS, AUTOENCODER, VIDEO_DECODER, UNET]


def image_shape(name: str, size: int) -> tuple[int, ...]:
    if name == VIDEO_DECODER:
        return *VIDEO_LATENT, size // VIDEO_SCALE, size // VIDEO_SCALE
    return 3, size, size


def build(name: str) -> Any:
    """In eval mode. A network of ours has random weights."""
    if is_path(name):
        return _users_own(name).eval()
    if name in (AUTOENCODER, VIDEO_DECODER, UNET):
        return _from_diffusers(name, imported("diffusers", "the diffusers package")).eval()
    if name != LPIPS:
        return importlib.import_module("torchvision.models").get_model(name).eval()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # it calls torchvision with old keywords
        return imported(LPIPS, "the lpips package").LPIPS(net="vgg", pnet_rand=True, verbose=False)


def _from_diffusers(name: str, diffusers: Any) -> Any:
    if name == VIDEO_DECODER:
        return VideoDecoder(diffusers.AutoencoderKLWan())
    if name == AUTOENCODER:
        down, up = ((block,) * len(AUTOENCODER_WIDTHS) for block in ("DownEncoderBlock2D", "UpDecoderBlock2D"))
        return diffusers.AutoencoderKL(3, 3, down, up, AUTOENCODER_WIDTHS, layers_per_block=2)
    attention = ("", "", "", "", "Attn", "")
    down, up = tuple(f"{each}DownBlock2D" for each in attention), tuple(f"{each}UpBlock2D" for each in attention[::-1])
    return Denoiser(diffusers.UNet2DModel(down_block_types=down, up_block_types=up, block_out_channels=UNET_WIDTHS))


def _users_own(path: str) -> nn.Module:
    """`path` names a module, or what makes one when it is called without arguments."""
    try:
        found = pkgutil.resolve_name(path)
        model = found if isinstance(found, nn.Module) else found()
    except Exception as error:  # the user's own code may raise anything
        raise StudyError(f"cannot make a model from {path!r}: {type(error).__name__}: {error}") from error
    if not isinstance(model, nn.Module):
        raise StudyError(f"{path!r} gives a {type(model).__name__}, and no torch.nn.Module")
    return copy.deepcopy(model) if model is found else model


@torch.no_grad()
def calibrate(model: nn.Module, shape: tuple[int, ...], device: torch.device) -> None:
    """Random weights make some networks' activations vanish. Their BatchNorms then get random images' statistics."""
    norms = [each for each in model.modules() if isinstance(each, nn.BatchNorm2d)]
    if norms and model(images := torch.randn(shape, device=device)).std(0).max() < VANISHING:
        for norm in norms:
            norm.train().momentum = 1.0
        model(images)
        model.eval()


def train(model: nn.Module) -> None:
    """Dropout stays off, since its random numbers would defeat the check."""
    for module in model.modules():
        module.training = not any(word in type(module).__name__ for word in ("Drop", "Stochastic"))


def input_count(name: str) -> int:
    return 2 if name == LPIPS else 1


def step(module: Any, backward: bool, *images: Tensor, autocast: torch.dtype | None = None) -> Tensor:
    """Returns what is checked: the output, or a loss's gradient at the first of its two images."""
    to_image = backward and len(images) > 1
    first = images[0].detach().requires_grad_() if to_image else images[0]
    with torch.set_grad_enabled(backward), torch.autocast(first.device.type, autocast, enabled=bool(autocast)):
        output: Tensor = tree_leaves(module(first, *images[1:]))[0]
    if to_image:
        return torch.autograd.grad(output.sum(), first)[0]
    if backward:
        torch.autograd.grad(output.float().square().mean(), list(module.parameters()), allow_unused=True)
    return output.detach()


def imported(module: str, what: str) -> Any:
    try:
        return importlib.import_module(module)
    except (ImportError, RuntimeError) as error:
        raise StudyError(f"this command needs {what}: {error}") from error
