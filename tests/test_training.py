"""An accelerated model follows PyTorch's loss curve, alone and under DistributedDataParallel."""

import copy
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from models import UNet, accelerated, heard, images
from torch.nn.parallel import DistributedDataParallel

from vggkernels.fusion import policy

STEPS = 8


def loss_curve(model, batches, steps=STEPS):
    optimiser, losses = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9), []
    for step in range(steps):
        batch = batches[step % len(batches)]
        loss = F.mse_loss(model(batch), batch[:, :2])
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    return torch.tensor(losses, dtype=torch.float64)


def train_in_one_process(rank, world, backend, rendezvous):
    device = f"cuda:{rank}" if backend == "nccl" else "cpu"
    dist.init_process_group(backend, f"file://{rendezvous}", timedelta(seconds=120), world, rank)
    torch.manual_seed(0)
    model = UNet(4).to(device, torch.float64)
    torch.manual_seed(rank)
    batches = [images(2, 3, 8, 8, device=device) for _ in range(2)]
    # Buckets this small make Dynamo cut the graph, so that communication overlaps the backward pass.
    plain, fast = (
        DistributedDataParallel(each, bucket_cap_mb=0.01) for each in (copy.deepcopy(model), accelerated(model))
    )
    with policy.taking_everything(), heard() as (steps, left):
        ours = loss_curve(fast, batches)
    assert (len(steps), left) == (12 * STEPS, [])
    assert ours[-1] < ours[0] / 2
    torch.testing.assert_close(ours, loss_curve(plain, batches))
    torch.testing.assert_close(fast.state_dict(), plain.state_dict())
    dist.destroy_process_group()


@pytest.mark.parametrize("backend", ["gloo", pytest.param("nccl", marks=pytest.mark.gpu)])
def test_distributed_data_parallel(backend, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    world = 2 if backend == "gloo" else min(torch.cuda.device_count(), 2)
    torch.multiprocessing.spawn(train_in_one_process, (world, backend, tmp_path / "rendezvous"), nprocs=world)


@pytest.mark.hopper
@pytest.mark.parametrize("autocast", [False, True])
def test_training_on_hopper(autocast):
    model = UNet(32).cuda()
    batches = [images(8, 3, 64, 64, device="cuda", dtype=torch.float32) for _ in range(4)]
    curves = []
    with heard() as (steps, _):
        for module in (accelerated(model), model):
            module.forward = torch.autocast("cuda", torch.bfloat16, enabled=autocast)(module.forward)
            module.register_forward_hook(lambda _, inputs, output: output.float())
            curves.append(loss_curve(module, batches, steps=40))
    assert steps
    assert curves[0][-1] < curves[0][0] / 5
    torch.testing.assert_close(*curves, rtol=0.05, atol=0)
