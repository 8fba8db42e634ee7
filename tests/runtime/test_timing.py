"""The timing harness, and the checks that stand beside it."""

import math
import time

import pytest
import torch

from vggkernels.bench.layers import LAYERS, PRECISIONS, Case, Layer
from vggkernels.bench.measuring import checking
from vggkernels.bench.measuring.peers import Contender, random_operands
from vggkernels.bench.measuring.switches import autotuning, computing_in
from vggkernels.bench.records import Error, Timing
from vggkernels.runtime import timing

CPU = torch.device("cpu")
SMALL_CONV = Case(Layer.vgg("small", 4, 6, 5, 5), 3, PRECISIONS["fp32"], "NHWC")
WHOLE, BARE = Contender("whole", print), Contender("bare", print, bare=True)


def test_a_race_alternates_its_order():
    turns = []
    times = timing.race({name: lambda name=name: turns.append(name) or 2.0 for name in "abc"})
    assert "".join(turns).startswith("abccbaabc")
    assert times == dict.fromkeys("abc", Timing(2.0, 0.0, timing.ROUNDS))


@pytest.mark.parametrize(("seconds", "samples"), [(0.001, 9), (0.08, 4), (0.5, 3), (2.0, 2), (10.0, 1)])
def test_a_slow_contender_gets_fewer_samples_and_a_fast_one_keeps_its_own(monkeypatch, seconds, samples):
    spent = []
    monkeypatch.setattr(timing.time, "perf_counter", lambda: sum(spent))
    times = timing.race({"slow": lambda: spent.append(seconds) or seconds * 1e6, "fast": lambda: 1.0})
    assert (times["slow"].samples, times["fast"].samples) == (samples, timing.ROUNDS)


def test_a_very_slow_call_that_was_already_timed_is_not_repeated():
    assert timing.race({"slow": pytest.fail}, taken={"slow": 8e6}) == {"slow": Timing(8e6, None, 1)}


def test_one_outlier_moves_neither_median_nor_spread():
    assert timing.summarize([9, 10, 1000, 11, 8]) == Timing(10, 0.2, 5)


def test_the_wall_timer_rotates_across_samples_and_reports_one_call():
    seen = []
    sets = [(torch.tensor(index),) for index in range(3)]
    timer = timing.wall_timer(lambda x: seen.append(int(x)) or time.sleep(0.002), sets, calls=2)
    began = time.perf_counter()
    samples = [timer(), timer()]
    assert seen == [0, 1, 2, 0]
    assert 2 * 2000 <= sum(samples) <= (time.perf_counter() - began) * 1e6 / 2


@pytest.mark.parametrize(("traffic", "sets"), [(10, 20), (60, 4), (10**400, 2), (1, 64)])
def test_enough_sets_rotate_to_overwrite_l2(traffic, sets):
    assert timing.sets_for_cold_cache(traffic, l2_bytes=50) == sets


@pytest.mark.gpu
def test_the_graph_timer_uses_every_set_and_scales_with_the_work():
    counters = [(torch.zeros(1, device="cuda"),) for _ in range(3)]
    timing.GraphTimer(lambda x: x.add_(1), counters)()
    assert [int(x) for (x,) in counters] == [1 + 6, 6, 6]  # a warm-up, and two replays of three turns

    def spin(cycles):
        return timing.gpu_timer(lambda _: torch.cuda._sleep(cycles), counters)

    times = timing.race({"once": spin(200_000), "twice": spin(400_000)})
    assert times["twice"].median_us / times["once"].median_us == pytest.approx(2, rel=0.2)


def test_work_and_traffic_of_the_named_layers():
    intensities = [
        (case := Case(LAYERS[name], 1, PRECISIONS["fp32"], "NHWC")).flop / case.traffic_bytes
        for name in ("Conv1", "Conv2", "Classifier1")
    ]
    assert intensities == pytest.approx([143, 90, 0.5], rel=0.01)
    assert Case(LAYERS["Conv1"], 16, PRECISIONS["fp16"], "NHWC").flop == 2 * 16 * 224 * 224 * 64 * 64 * 9


def test_operands_follow_the_seed_and_the_layout():
    first, second = random_operands(SMALL_CONV, 2, 7, CPU)
    assert first.input.is_contiguous(memory_format=torch.channels_last)
    assert first.weight.is_contiguous(memory_format=torch.channels_last)
    assert not torch.equal(first.input, second.input)
    assert torch.equal(first.input, random_operands(SMALL_CONV, 1, 7, CPU)[0].input)
    assert not torch.equal(first.input, random_operands(SMALL_CONV, 1, 8, CPU)[0].input)


def test_pytorchs_flags_come_back_after_an_exception():
    def flags():
        cudnn = torch.backends.cudnn
        return cudnn.conv.fp32_precision, torch.backends.cuda.matmul.fp32_precision, cudnn.benchmark

    def fail_inside():
        with computing_in(PRECISIONS["fp32"]), autotuning(True):
            raise KeyError(*flags())

    before = flags()
    with pytest.raises(KeyError) as caught:
        fail_inside()
    assert (caught.value.args, flags()) == (("ieee", "ieee", True), before)


@pytest.fixture
def sliced(monkeypatch):
    """Operands that are checked one image at a time, and their exact result."""
    monkeypatch.setattr(checking, "SLICE_ELEMENTS", 1)
    (operands,) = random_operands(SMALL_CONV, 1, 0, CPU)
    return operands, torch.conv2d(*(operand.double() for operand in operands), padding=1).relu()


def test_errors_in_slices_equal_errors_of_the_whole(sliced):
    operands, want = sliced
    got = want.half()
    bare = torch.conv2d(operands.input, operands.weight, padding=1)
    errors = checking.errors(SMALL_CONV, operands, {WHOLE: got, BARE: bare})
    assert errors[WHOLE].norm == pytest.approx(float((got - want).norm() / want.norm()))
    assert errors[WHOLE].worst == pytest.approx(float((got - want).abs().max() / want.max()))
    assert errors[BARE].within(1e-6)


@pytest.mark.parametrize("image", [0, -1])
@pytest.mark.parametrize("value", [math.nan, math.inf, -1.0])
def test_one_bad_element_fails(sliced, image, value):
    operands, got = sliced
    got[image, 2, 3, 4] = value
    assert not checking.errors(SMALL_CONV, operands, {WHOLE: got})[WHOLE].within(3e-3)


def test_a_wrong_shape_fails_even_if_it_broadcasts(sliced):
    operands, want = sliced
    assert checking.errors(SMALL_CONV, operands, {WHOLE: want[None]}) == {WHOLE: Error(None, None)}


def test_the_worst_element_has_a_limit_of_its_own():
    assert Error(1e-6, 4e-6).within(1e-6)
    assert not Error(1e-7, 5e-6).within(1e-6)
