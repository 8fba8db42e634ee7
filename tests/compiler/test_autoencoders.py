"""The autoencoders of diffusers, accelerated: real weights, videos, and sizes that only a large GPU holds."""

import copy

import pytest
import torch
import torch.nn.functional as F
from models import accelerated, heard, package
from stock import relative_error

import vggkernels as vk
from vggkernels.bench.networks import models
from vggkernels.compiler import policy

PRETRAINED = "stabilityai/sd-vae-ft-mse"
LARGE_DECODE_BYTES = 60 << 30


@pytest.fixture
def diffusers():
    package("torchvision")
    return pytest.importorskip("diffusers")


@torch.no_grad()
def test_a_real_picture_is_as_close_to_float32_as_eager_bfloat16s(diffusers, device):
    hub = pytest.importorskip("huggingface_hub")
    try:
        folder = hub.snapshot_download(PRETRAINED, allow_patterns=["config.json", "*.safetensors"])
    except hub.errors.LocalEntryNotFoundError as error:
        pytest.skip(f"needs {PRETRAINED} from the Hugging Face hub: {error}")
    vae, side = diffusers.AutoencoderKL.from_pretrained(folder).to(device), 24 if device == "cpu" else 512
    # On one small picture, chance moves either side's error by a tenth.
    picture = F.interpolate(torch.rand(4, 3, 5, 5, device=device) * 2 - 1, (side, side), mode="bicubic")
    latent = vae.encode(picture).latent_dist.mode().bfloat16()
    exact, eager = vae.decode(latent.float()).sample, vae.bfloat16().decode(latent).sample
    with policy.taking_everything(), heard() as (steps, _):
        got = vk.accelerate(vae).decode(latent).sample
    assert sum("GroupNorm" in step.parts for step in steps) == 30
    assert relative_error(got, exact) <= relative_error(eager, exact)


def wan(diffusers, width=8):
    return diffusers.AutoencoderKLWan(width, z_dim=4, dim_mult=[1, 2], num_res_blocks=1, temperal_downsample=[True])


def cogvideox(diffusers):
    blocks = {"down_block_types": ("CogVideoXDownBlock3D",) * 2, "up_block_types": ("CogVideoXUpBlock3D",) * 2}
    small = {"block_out_channels": (8, 8), "latent_channels": 4, "layers_per_block": 1, "norm_num_groups": 2}
    return diffusers.AutoencoderKLCogVideoX(**blocks, **small, temporal_compression_ratio=2)


def hunyuan(diffusers):
    blocks = {"down_block_types": ("HunyuanVideoDownBlock3D",) * 2, "up_block_types": ("HunyuanVideoUpBlock3D",) * 2}
    small = {"block_out_channels": (8, 8), "latent_channels": 4, "layers_per_block": 1, "norm_num_groups": 2}
    return diffusers.AutoencoderKLHunyuanVideo(**blocks, **small, spatial_compression_ratio=2)


@pytest.mark.parametrize(("build", "norm"), [(wan, "RMS norm"), (cogvideox, "GroupNorm"), (hunyuan, "GroupNorm")])
@torch.no_grad()
def test_video_decoders(diffusers, device, build, norm):
    vae, latent = build(diffusers).to(device).eval(), torch.randn(1, 4, 3, 4, 4, device=device)
    exact = copy.deepcopy(vae).double().decode(latent.double()).sample
    fast, eager = accelerated(vae), vae.decode(latent).sample
    with policy.taking_everything():
        with heard() as (steps, left):
            first = fast.decode(latent).sample
        later = [fast.decode(latent).sample for _ in range(2)]
    assert not left
    assert sum(norm in step.parts for step in steps) >= 10
    assert all(torch.equal(each, first) and each.stride() == eager.stride() for each in later)
    assert relative_error(first, exact) <= max(3 * relative_error(eager, exact), 1e-5)


@pytest.mark.hopper
@torch.no_grad()
def test_memory_stays_flat_over_a_long_video(diffusers):
    vae = vk.accelerate(wan(diffusers, 96).to("cuda", torch.bfloat16).eval())

    def peak_and_video(frames):
        latent = torch.randn(1, 4, frames, 64, 64, device="cuda", dtype=torch.bfloat16)
        vae.decode(latent)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        video = vae.decode(latent).sample
        return torch.cuda.max_memory_allocated() - before, video.nbytes

    with policy.taking_everything():
        (short, _), (long, video_bytes) = peak_and_video(4), peak_and_video(40)
    assert long <= short + 3 * video_bytes  # the model itself holds the frames so far, their next copy and the latents


@pytest.mark.hopper
@torch.no_grad()
def test_a_decode_at_4096(diffusers):
    """Its last upsampling has 2³² elements."""
    if torch.cuda.mem_get_info()[0] < LARGE_DECODE_BYTES:
        pytest.skip("needs 60 GB of free GPU memory")
    vae = models.build(models.AUTOENCODER).to("cuda", torch.bfloat16)
    vae.decoder.mid_block.attentions[0] = None  # it is PyTorch's own, and would take seconds
    latent = torch.randn(1, 4, 512, 512, device="cuda", dtype=torch.bfloat16)
    with heard() as (steps, left):
        got = accelerated(vae).decode(latent).sample
    assert len(steps) > 50
    assert len(left) <= 1
    assert relative_error(got, vae.decode(latent).sample) < 0.06  # both sides round to bfloat16 thirty times
