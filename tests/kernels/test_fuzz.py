"""Random layers with exact data, bit for bit against float64."""

import fuzzer
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from oracle import assert_same, check_exact, float64, integers, layer, ours

from vggkernels import runtime
from vggkernels.planner.sm90.tiled.loading import Loader
from vggkernels.planner.sm90.tiled.plan import Schedule
from vggkernels.planner.sm90.tiled.search import COLUMNS, RANKS, SPLIT_COLUMNS
from vggkernels.planner.sm90.tiled.stores import Store


def test_fuzzer_reaches_every_variant(precision):
    _, reached, possible = fuzzer.schedule(precision)
    assert reached == possible
    split = precision == "fp32"
    built = {(warps, n) for warps, widths in COLUMNS.items() for n in (SPLIT_COLUMNS if split else widths)}
    assert {v[1:3] for v in reached if v[0] == "columns"} == built
    assert {v[1] for v in reached if v[0] == "loading"} == {
        loader for loader in Loader if split or loader.name != "quads"
    }
    assert {v[1] for v in reached if v[0] == "style"} == {"tall", "wide", "flat", "lines", "wrapped", "dense", "run"}
    assert {v[1:] for v in reached if v[0] == "ranks"} == {
        (ranks, warpgroups) for ranks in RANKS for warpgroups in Schedule
    }
    assert {v[1] for v in reached if v[0] == "copy"} == set(Store) - {Store.general, Store.packed}
    assert {v[0] for v in reached} >= {"StreamPlan", "MatvecPlan", "DirectPlan"}
    assert precision.endswith("32") or {("first layer", "pool", 1), ("first layer", "pool", 2)} <= reached


@pytest.mark.hopper
def test_every_hopper_variant(precision, dtype):
    """Also pins down descriptors that start inside the swizzle pattern, which PTX leaves unspecified."""
    for case, plans in fuzzer.schedule(precision)[0]:
        operands = layer(case.input_shape, case.outputs, dtype, "cuda", case.layout)[: 2 + case.bias]
        want = float64(*operands, **case.options)
        for plan in plans:
            with runtime.choosing(lambda *_, plan=plan: plan):
                assert_same(ours(*operands, **case.options), want, f"{case}\n{plan!r}")


def pairs(least, most):
    return st.tuples(st.integers(least, most), st.integers(least, most))


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@settings(derandomize=True, database=None, deadline=None, max_examples=150)
@given(
    st.fixed_dictionaries({"stride": pairs(1, 3), "padding": pairs(0, 3), "dilation": pairs(1, 3)}),
    st.fixed_dictionaries({"activation": st.sampled_from([None, "relu"]), "pool": st.sampled_from([None, 2])}),
    st.tuples(st.integers(1, 3), pairs(1, 20), pairs(1, 4), pairs(1, 9), st.integers(1, 3)),
    st.sampled_from([torch.float16, torch.bfloat16, torch.float32, torch.float64]),
    st.tuples(*[st.sampled_from(["nchw", "nhwc"])] * 2),
)
def test_any_geometry(where, geometry, epilogue, sizes, element, layouts):
    batch, image, taps, (inputs, outputs), groups = sizes
    for side, tap, stride, padding, dilation in zip(
        image, taps, *map(geometry.get, ("stride", "padding", "dilation")), strict=True
    ):
        assume(side + 2 * padding - dilation * (tap - 1) > (stride if epilogue["pool"] else 0))
    x = integers((batch, inputs * groups, *image), element, where, layouts[0])
    w = integers((outputs * groups, inputs, *taps), element, where, layouts[1])
    check_exact(x, w, integers((len(w),), element, where), groups=groups, **geometry, **epilogue)
