"""Recover an image from noise by matching its VGG16 features. Needs torchvision.

python examples/perceptual.py                                      # random weights and a made-up picture
python examples/perceptual.py --pretrained --image cat.jpg --output recovered.png
"""

import argparse
import time

import torch
import torch.nn.functional as F
import torchvision
from torch import nn
from torchvision.io import ImageReadMode, decode_image

import vggkernels as vk


class PerceptualLoss(nn.Module):
    def __init__(self, pretrained: bool) -> None:
        super().__init__()
        trunk = torchvision.models.vgg16(weights="DEFAULT" if pretrained else None).features.requires_grad_(False)
        self.slices = nn.ModuleList([trunk[:4], trunk[4:9], trunk[9:16], trunk[16:23]])

    def forward(self, image: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        image, target, loss = (image - 0.45) / 0.225, (target - 0.45) / 0.225, image.new_zeros(())
        for layers in self.slices:
            image, target = layers(image), layers(target)
            loss = loss + F.l1_loss(image, target)
        return loss


device = "cuda" if torch.cuda.is_available() else "cpu"
parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--image", help="the picture to recover")
parser.add_argument("--output", help="where to save the result")
parser.add_argument("--pretrained", action="store_true", help="download ImageNet weights")
parser.add_argument("--size", type=int, default=512 if device == "cuda" else 32)
parser.add_argument("--steps", type=int, default=200)
flags = parser.parse_args()

torch.manual_seed(0)
picture = decode_image(flags.image, ImageReadMode.RGB) / 255 if flags.image else torch.rand(3, 6, 6)
target = F.interpolate(picture[None].to(device), (flags.size, flags.size), mode="bilinear", antialias=True)
image = torch.rand_like(target, requires_grad=True)
optimiser = torch.optim.Adam([image], lr=0.03)

perceptual_loss = vk.accelerate(PerceptualLoss(flags.pretrained).to(device))  # the one new line

began = time.perf_counter()
for step in range(1, flags.steps + 1):
    optimiser.zero_grad()
    loss = perceptual_loss(image, target)
    loss.backward()
    optimiser.step()
    if step in (1, flags.steps) or step % 50 == 0:
        print(f"step {step}: loss {loss.item():.4f} after {time.perf_counter() - began:.1f} s")
if flags.output:
    torchvision.utils.save_image(image, flags.output)
