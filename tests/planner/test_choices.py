"""Listing a call's plans, and forcing one."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from reference import LARGE, check_both_ways, gradients, leaves, signs

import vggkernels as vk
from vggkernels import runtime
from vggkernels.planner.constraints import DIRECTIONS
from vggkernels.planner.machine import H100
from vggkernels.planner.problem import Form
from vggkernels.runtime import cache, launch

DEEP = replace(LARGE["3x3"], input=(1, 256, 14, 14), weight=(128, 256, 3, 3))


@pytest.fixture
def planned_for_h100(monkeypatch):
    """Host tensors get an H100's plans, and nothing is launched."""

    class Idle:
        def __getattr__(self, kernel):
            return lambda *_: SimpleNamespace(start=lambda *_: None)

    monkeypatch.setattr(launch, "machine_of", lambda _: H100)
    monkeypatch.setattr(cache, "_prepared", {})
    monkeypatch.setattr(launch, "_C", Idle())


def plans_of(call, tensors):
    input, weight, *rest = tensors.values()
    return vk.plans(getattr(vk, call.name), input, weight, *rest, **call.options)


def launched(call, tensors, **keywords):
    """The kernel of each direction."""
    ran = {}
    with runtime.observing(lambda plan, problem, _: "pointwise" in plan.kernel or ran.update({problem.form: plan})):
        outputs = call.ours(tensors, **keywords)
        gradients(outputs, tensors, outputs)
    return [*(plan for form, plan in ran.items() if form is not Form.weight_gradient), ran[Form.weight_gradient]]


def test_the_host_has_one_plan_and_says_why():
    tensors = leaves(DEEP.tensors())
    with runtime.recording() as launches:
        found = plans_of(DEEP, tensors)
    assert not launches
    assert all(tensor.grad is None for tensor in tensors.values())
    assert tuple(found) == DIRECTIONS
    for direction, choices in found.items():
        assert [(plan.direction, plan.kernel) for plan in choices.candidates] == [(direction, "direct")]
        assert "on the CPU" in choices.refused["tiled"]
        assert "refused  tiled: " in str(choices)
    with torch.inference_mode():
        assert plans_of(DEEP, DEEP.tensors()) == found


@pytest.mark.usefixtures("planned_for_h100")
@pytest.mark.parametrize("name", ["3x3", "strided", "depthwise", "transposed", "few rows"])
def test_the_first_candidate_is_the_default_and_any_other_can_be_forced(name):
    call = LARGE[name].changed(activation="relu")
    tensors = leaves(call.tensors(torch.float16, layout="nhwc"))
    listed = [choices.candidates for choices in plans_of(call, tensors).values()]
    for candidates in listed:
        assert len({plan.name for plan in candidates}) == len(candidates) > 1
    for position in (None, len(listed[0]) // 2, -1):
        wanted_plans = [
            candidates[(position or 0) % len(candidates) if position != -1 else -1] for candidates in listed
        ]
        ran = launched(call, tensors, plan=wanted_plans if position else None)
        assert all(wanted_plan.name.startswith(str(plan)) for wanted_plan, plan in zip(wanted_plans, ran, strict=True))


@pytest.mark.usefixtures("planned_for_h100")
def test_tile_stages_and_split_k_are_forced_alone_and_leave_other_calls_alone():
    tensors = leaves(DEEP.tensors(torch.float16, layout="nhwc"))
    default = launched(DEEP, tensors)
    candidates = plans_of(DEEP, tensors)["forward"].candidates
    tile = next(plan.tile for plan in candidates if plan.kernel == "tiled" and plan.tile != candidates[0].tile)
    assert launched(DEEP, tensors, plan=vk.Plan(tile=tile))[0].tiling.tile == tile
    for split_k in (1, 2):
        forward, *backward = launched(DEEP, tensors, plan=vk.Plan(split_k=split_k))
        assert (forward.ranks, backward) == (split_k, default[1:])
    for stages in (2, 3):
        assert launched(DEEP, tensors, plan=vk.Plan(stages=stages))[0].shared.weights.slots == stages
    assert launched(DEEP, tensors) == default


@pytest.mark.usefixtures("planned_for_h100")
@pytest.mark.parametrize(
    ("wanted_plan", "message"),
    [
        ({"kernel": "matvec"}, "kernel='matvec', which cannot run this forward call: it takes only"),
        ({"kernel": "fft"}, "its candidates have 'tiled'"),
        ({"tile": (9, 9, 9)}, r"tile=\(9, 9, 9\), which cannot run"),
        ({"split_k": 1000}, "split_k=1000, which cannot run"),
        ({"stages": 1000}, "stages=1000, which cannot run"),
        ({"direction": "weight_gradient", "kernel": "first_layer"}, "cannot run this weight_gradient call"),
        ({"direction": "sideways"}, "direction must be one of"),
    ],
)
def test_an_impossible_plan_raises_with_the_reason(wanted_plan, message):
    with pytest.raises(ValueError, match=message):
        launched(DEEP, leaves(DEEP.tensors(torch.float16, layout="nhwc")), plan=vk.Plan(**wanted_plan))


def test_bad_requests():
    tensors = DEEP.tensors()
    with pytest.raises(TypeError, match="function must be"):
        vk.plans(torch.nn.functional.conv2d, *tensors.values())
    with pytest.raises(ValueError, match="stride must be"):
        vk.plans(vk.conv2d, *tensors.values(), stride=0)
    with pytest.raises(ValueError, match="two plans for the direction"):
        DEEP.ours(tensors, plan=[vk.Plan(), vk.Plan()])
    check_both_ways(LARGE["first"], LARGE["first"].tensors())


@pytest.mark.gpu
@pytest.mark.parametrize("call", [DEEP, LARGE["strided"], LARGE["linear"]], ids=str)
def test_forced_plans_are_exact(call):
    tensors = call.tensors(torch.bfloat16, "cuda", "nhwc", signs)
    for choices in plans_of(call, tensors).values():
        for plan in {(plan.kernel, plan.split_k): plan for plan in choices.candidates}.values():
            check_both_ways(call, tensors, plan=plan)


@pytest.mark.hopper
@pytest.mark.parametrize("stages", [2, 3])
def test_forced_stages_are_exact(stages):
    wanted_plans = [vk.Plan(direction=direction, stages=stages) for direction in DIRECTIONS]
    check_both_ways(DEEP, DEEP.tensors(torch.bfloat16, "cuda", "nhwc", signs), plan=wanted_plans)
