"""An accelerated model follows PyTorch's loss curve, alone and under DistributedDataParallel."""

import copy
import gc
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from models import UNet, accelerated, conv, heard, images
from torch.nn.parallel import DistributedDataParallel

from vggkernels.compiler import grouping, policy
from vggkernels.compiler.backend import backend as compile_graph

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
    dist.init_process_group(backend, f"file://{rendezvous}", timedelta(seconds=120), world, rank)
    compare_distributed_training(rank, f"cuda:{rank}" if backend == "nccl" else "cpu")
    # The models must go before the group: its last owner joins Gloo's threads, which need the GIL that a reducer holds.
    gc.collect()
    dist.destroy_process_group()


def compare_distributed_training(rank, device):
    torch.manual_seed(0)
    model = UNet(4).to(device, torch.float64)
    torch.manual_seed(rank)
    batches = [images(2, 3, 8, 8, device=device) for _ in range(2)]
    grouping.BUCKET_BYTES = 10_000  # so that even this model's regions are cut
    plain, fast = (
        DistributedDataParallel(each, bucket_cap_mb=0.01) for each in (copy.deepcopy(model), accelerated(model))
    )
    with policy.taking_everything(), heard() as (steps, left):
        ours = loss_curve(fast, batches)
    assert (len(steps), left) == (24 * STEPS, [])
    assert ours[-1] < ours[0] / 2
    torch.testing.assert_close(ours, loss_curve(plain, batches))
    torch.testing.assert_close(fast.state_dict(), plain.state_dict())

    # Under torch.compile, Dynamo cuts a graph with over a megabyte of weights before the backend sees it.
    wide = torch.nn.Sequential(conv(3, 128), torch.nn.ReLU(), conv(128, 128), conv(128, 2)).to(device, torch.float64)
    compiled = torch.compile(copy.deepcopy(wide), backend=compile_graph)
    plain, fast = (DistributedDataParallel(each, bucket_cap_mb=1) for each in (wide, compiled))
    with policy.taking_everything(), heard() as (steps, _):
        ours = loss_curve(fast, batches, steps=2)
    assert len(steps) == 3 * 2
    torch.testing.assert_close(ours, loss_curve(plain, batches, steps=2))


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
    with policy.taking_everything(), heard() as (steps, _):  # it is too small to be worth taking
        for module in (accelerated(model), model):
            module.forward = torch.autocast("cuda", torch.bfloat16, enabled=autocast)(module.forward)
            module.register_forward_hook(lambda _, inputs, output: output.float())
            curves.append(loss_curve(module, batches, steps=40))
    assert steps
    assert curves[0][-1] < curves[0][0] / 5
    torch.testing.assert_close(*curves, rtol=0.05, atol=0)
