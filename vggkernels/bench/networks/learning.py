"""Whether an accelerated model learns as the plain one does: two small networks on scikit-learn's digits."""

from __future__ import annotations

import statistics
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import vggkernels as vk
from vggkernels.bench.files import Format
from vggkernels.bench.networks.models import imported
from vggkernels.bench.records import Environment
from vggkernels.compiler import policy

CLASSES, BRIGHTEST = 10, 16  # of the digits
WINDOW = 10  # steps whose losses are averaged
LEARNING_RATE = 1e-3  # at first. It decays along a cosine, as in most recipes


class Scale(NamedTuple):
    side: int = 32  # to which the 8×8 digits are enlarged
    width: int = 64
    batch: int = 128
    steps: int = 300


@dataclass(frozen=True)
class Curves:
    """Each step's loss. A seed draws the first weights and the batches."""

    network: str
    eager: list[float]
    accelerated: list[float]  # with the same seed
    other_seed: list[float]  # in eager PyTorch

    def distance(self, other: list[float]) -> float:
        """From the eager curve: the mean relative difference of the smoothed losses."""
        return statistics.fmean(abs(a / b - 1) for a, b in zip(smoothed(other), smoothed(self.eager), strict=True))

    @property
    def agrees(self) -> bool:
        return self.distance(self.accelerated) <= self.distance(self.other_seed)

    def __str__(self) -> str:
        ours, seeds = map(self.distance, (self.accelerated, self.other_seed))
        return f"{self.network}: {ours:.1%} from eager, and another seed {seeds:.1%}"


@dataclass(frozen=True)
class Learning:
    date: str
    environment: Environment
    curves: list[Curves]


LEARNING = Format("vggkernels-learning", 1, "learning", Learning)


def smoothed(losses: list[float]) -> list[float]:
    return [statistics.fmean(losses[start : start + WINDOW]) for start in range(0, len(losses), WINDOW)]


class _Residual(nn.Module):
    def __init__(self, *layers: nn.Module) -> None:
        super().__init__()
        self.layers = nn.Sequential(*layers)

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.layers(x) + x)


def _classifier(width: int) -> nn.Module:
    def normed(inputs: int, outputs: int) -> list[nn.Module]:
        return [nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs)]

    block = _Residual(*normed(width, width), nn.ReLU(), *normed(width, width))
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(2 * width, CLASSES)
    return nn.Sequential(
        *normed(1, width), nn.ReLU(), nn.MaxPool2d(3, 2, 1), block, *normed(width, 2 * width), nn.ReLU(), *head
    )


def _autoencoder(width: int) -> nn.Module:
    def normed(stride: int = 1) -> list[nn.Module]:
        return [nn.Conv2d(width, width, 3, stride, 1), nn.GroupNorm(width // 4, width), nn.SiLU()]

    encoder = nn.Conv2d(1, width, 3, padding=1), *normed(2), *normed(2), nn.Conv2d(width, 2, 1)
    decoder = nn.Conv2d(2, width, 1), *(each for _ in range(2) for each in (nn.Upsample(scale_factor=2), *normed()))
    return nn.Sequential(*encoder, *decoder, nn.Conv2d(width, 1, 3, padding=1))


NETWORKS: dict[str, Callable[[int], nn.Module]] = {
    "BatchNorm classifier": _classifier,
    "GroupNorm autoencoder": _autoencoder,
}


def curves(network: str, scale: Scale, device: torch.device) -> Curves:
    """Every layer is taken, although the networks may be too small to gain."""
    digits = imported("sklearn.datasets", "scikit-learn").load_digits()
    images = torch.tensor(digits.images / BRIGHTEST, dtype=torch.float32, device=device).unsqueeze(1)
    images, labels = F.interpolate(images, scale.side, mode="bilinear"), torch.tensor(digits.target, device=device)

    def train(seed: int, prepare: Callable[[nn.Module], nn.Module] = lambda model: model) -> list[float]:
        torch.manual_seed(seed)
        model = prepare(NETWORKS[network](scale.width).to(device))
        optimiser, losses = torch.optim.AdamW(model.parameters(), LEARNING_RATE), []
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, scale.steps)
        for batch in torch.randint(len(images), (scale.steps, scale.batch)).to(device):
            with torch.autocast(device.type, torch.bfloat16):
                output = model(images[batch]).float()
            loss = F.cross_entropy(output, labels[batch]) if output.dim() == 2 else F.mse_loss(output, images[batch])
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            schedule.step()
            losses.append(loss.detach())
        return [float(f"{each:.4g}") for each in torch.stack(losses).tolist()]

    with policy.taking_everything():
        return Curves(network, train(0), train(0, vk.accelerate), train(1))
