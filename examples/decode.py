"""Decode a latent with Stable Diffusion's autoencoder, with and without vk.accelerate. Needs diffusers and torchvision.

python examples/decode.py                                          # the latent of a made-up picture
python examples/decode.py --image cat.jpg --output decoded.png
"""

import argparse
import time

import torch
import torch.nn.functional as F
import torchvision
from diffusers import AutoencoderKL
from torchvision.io import ImageReadMode, decode_image

import vggkernels as vk

device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--model", default="stabilityai/sd-vae-ft-mse", help="a name on the Hugging Face hub, or a folder")
parser.add_argument("--image", help="the picture whose latent is decoded")
parser.add_argument("--output", help="where to save the result")
parser.add_argument("--size", type=int, default=1024 if device == "cuda" else 64)
flags = parser.parse_args()

torch.manual_seed(0)
torch.set_grad_enabled(False)
vae = AutoencoderKL.from_pretrained(flags.model, torch_dtype=dtype).to(device)
picture = decode_image(flags.image, ImageReadMode.RGB) / 255 if flags.image else torch.rand(3, 6, 6)
picture = F.interpolate(picture[None], (flags.size, flags.size), mode="bilinear", antialias=True)
latent = vae.encode(picture.to(device, dtype) * 2 - 1).latent_dist.mode()


def decode(label: str) -> torch.Tensor:
    for _ in range(3):  # the first call captures the model, and the second records its launches
        began = time.perf_counter()
        decoded = vae.decode(latent).sample
        decoded.sum().item()  # waits for the GPU
    print(f"{label}: {1e3 * (time.perf_counter() - began):.1f} ms")
    return decoded.float() / 2 + 0.5


plain = decode("eager PyTorch")
vk.accelerate(vae)  # the one new line
fast = decode("vk.accelerate")
print(f"the pictures differ by {255 * (fast - plain).abs().mean():.2f} of 255 levels on average")
if flags.output:
    torchvision.utils.save_image(fast, flags.output)
