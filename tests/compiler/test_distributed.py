"""An accelerated model under DistributedDataParallel and FSDP2: two processes on the CPU, and NCCL on the GPU."""

import copy
import gc
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from models import UNet, accelerated, conv, heard, images, loss_curve
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

import vggkernels as vk
from vggkernels import runtime
from vggkernels.compiler import grouping, policy
from vggkernels.compiler.backend import backend as compile_graph

STEPS = 8


def data_parallel(model, batches):
    plain, fast = (
        DistributedDataParallel(each, bucket_cap_mb=0.003) for each in (copy.deepcopy(model), accelerated(model))
    )
    with heard() as (steps, left):
        ours = loss_curve(fast, batches, STEPS)
    assert (len(steps), left) == (27 * STEPS, [])
    assert ours[-1] < ours[0] / 2
    torch.testing.assert_close(ours, loss_curve(plain, batches, STEPS))
    torch.testing.assert_close(fast.state_dict(), plain.state_dict())

    # Buckets are sent while our kernels still have work to do.
    launched = []
    fast.register_comm_hook(None, lambda state, bucket: launched.append(len(plans)) or allreduce_hook(state, bucket))
    loss = fast(batches[0]).sum()
    with runtime.recording() as plans:
        loss.backward()
    assert len(set(launched)) >= 3, launched
    assert launched[0] < len(plans) / 2


def compiled_data_parallel(model, batches):
    """Under torch.compile, Dynamo cuts a graph with over a megabyte of weights before the backend sees it."""
    wide = nn.Sequential(conv(3, 128), nn.ReLU(), conv(128, 128), conv(128, 2)).to(batches[0])
    compiled = torch.compile(copy.deepcopy(wide), backend=compile_graph)
    plain, fast = (DistributedDataParallel(each, bucket_cap_mb=1) for each in (wide, compiled))
    with heard() as (steps, _):
        ours = loss_curve(fast, batches, steps=2)
    assert len(steps) == 3 * 2
    torch.testing.assert_close(ours, loss_curve(plain, batches, steps=2))


def sharded(model, batches):
    """FSDP's hooks run as Python, so the blocks inside a sharded module are captured."""
    mesh = init_device_mesh(batches[0].device.type, (dist.get_world_size(),))

    def shard(each, dtype=None):
        for part in (each.middle, each.head, each):
            fully_shard(part, mesh=mesh, mp_policy=MixedPrecisionPolicy(dtype))
        return each

    def follows(fast, plain, batches, tolerance):
        with heard() as (steps, _), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            ours, theirs = (loss_curve(each, batches, 4) for each in (fast, plain))
        assert sum("BatchNorm" in step.parts for step in steps) == 8 * 4
        assert ours[-1] < ours[0]
        torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=0)

    follows(shard(accelerated(model)), shard(copy.deepcopy(model)), batches, 1e-7)
    for parameter in model.bfloat16().parameters():  # BatchNorm needs its statistics in the gathered dtype
        parameter.data = parameter.data.float()
    fast, plain = (shard(copy.deepcopy(model), torch.bfloat16) for _ in range(2))
    follows(vk.accelerate(fast), plain, [batch.bfloat16() for batch in batches], 0.1)


def synchronised(model, batches):
    model = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(model))
    fast = accelerated(model)
    with heard() as (steps, _):
        ours = loss_curve(fast, batches, 4)
    assert steps
    torch.testing.assert_close(ours, loss_curve(model, batches, 4))
    torch.testing.assert_close(fast.state_dict(), model.state_dict())


def train_in_one_process(rank, world, backend, rendezvous):
    device = f"cuda:{rank}" if backend == "nccl" else "cpu"
    dist.init_process_group(backend, f"file://{rendezvous}", timedelta(seconds=120), world, rank)
    grouping.BUCKET_BYTES = 5_000  # so that even this model's regions are cut
    for way in (data_parallel, compiled_data_parallel, sharded, *[synchronised] * (backend == "nccl")):
        torch.manual_seed(0)
        model = UNet(4).to(device, torch.float64)
        torch.manual_seed(rank)
        with policy.taking_everything():
            way(model, [images(2, 3, 8, 8, device=device) for _ in range(2)])
    # The models must go before the group: its last owner joins Gloo's threads, which need the GIL that a reducer holds.
    gc.collect()
    dist.destroy_process_group()


@pytest.mark.parametrize("backend", ["gloo", pytest.param("nccl", marks=pytest.mark.gpu)])
def test_training_in_several_processes(backend, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    world = 2 if backend == "gloo" else min(torch.cuda.device_count(), 2)
    torch.multiprocessing.spawn(train_in_one_process, (world, backend, tmp_path / "rendezvous"), nprocs=world)
