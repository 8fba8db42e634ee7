"""The README's example, checked against PyTorch, for an installed wheel. It uses a GPU if there is one."""

import copy
import sys
from pathlib import Path

import torch

import vggkernels as vk
from vggkernels import runtime
from vggkernels.compiler import policy

assert not Path(vk.__file__).is_relative_to(Path(__file__).resolve().parents[1]), "this is the checkout, not a wheel"
assert runtime.HAS_HOPPER, "the wheel lacks the Hopper kernels"
assert "vggkernels" in torch.compiler.list_backends()

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
eager = torch.nn.Sequential(torch.nn.Conv2d(64, 64, 3, padding=1), torch.nn.ReLU(), torch.nn.MaxPool2d(2)).to(device)
x = torch.randint(-2, 3, (2, 64, 16, 16), device=device).float()
for parameter in eager.parameters():
    parameter.data.random_(-2, 3)  # every precision is exact on small integers
model = vk.accelerate(copy.deepcopy(eager))

with policy.taking_everything(), runtime.recording() as launches:
    got = model(x)
    got.sum().backward()
    print(vk.explain(model, x))
want = eager.cpu()(x.cpu())
want.sum().backward()

assert launches, "none of our kernels ran"
assert torch.equal(got.cpu(), want)
assert torch.equal(model[0].weight.grad.cpu(), eager[0].weight.grad)
print(f"The wheel works under Python {sys.version.split()[0]} and torch {torch.__version__}, on {device}.")
