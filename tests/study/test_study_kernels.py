"""The study's four kernels, on the host and on the GPU."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import assert_same, float64, layer, poisoned

from vggkernels import runtime
from vggkernels.planner.study.launch import KERNELS, StudyLaunch

LAUNCHES = st.builds(
    StudyLaunch,
    tn=st.integers(1, 32),
    ti=st.integers(1, 40),
    tx=st.integers(1, 32),
    ty=st.integers(1, 12),
    block=st.sampled_from([1, 7, 32, 100, 1024]),
    grid=st.sampled_from([None, 1, 3, 200]),
)


def check(name, x, w, b, launch=None):
    with poisoned():
        got = runtime.study_kernel(name, x, w, b, launch)
    assert_same(got, float64(x, w, b, activation="relu", **({"padding": 1} if x.dim() == 4 else {})))


def operands(name, device, batch=2, inputs=5, height=6, width=7, outputs=9):
    return layer((batch, inputs, height, width)[: 4 if "Conv" in name else 2], outputs, device=device, layout="nhwc")


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", KERNELS)
@settings(derandomize=True, database=None, deadline=None, max_examples=40)
@given(LAUNCHES, st.tuples(*(st.integers(1, most) for most in (3, 40, 10, 36, 70))), st.booleans())
def test_any_size_on_any_tiles_and_grid(where, name, launch, sizes, biased):
    x, w, b = operands(name, where, *sizes)
    check(name, x, w, b if biased else None, launch)


@pytest.mark.parametrize("name", KERNELS)
def test_relu_keeps_nan(device, name):
    x, w, b = operands(name, device)
    x[(0,) * x.dim()] = math.nan
    check(name, x, w, b)


@pytest.mark.parametrize("field", ["tn", "ti", "tx", "ty", "block", "grid"])
def test_launch_names_the_field_that_is_out_of_range(field):
    for value in (0, 2**31):
        with pytest.raises(ValueError, match=f"{field} must be between 1"):
            StudyLaunch(**{field: value})


def test_operands_in_another_form_are_refused():
    x, w, b = operands("Conv1", "cpu")
    with pytest.raises(ValueError, match="input must be a float32 tensor"):
        runtime.study_kernel("Conv1", x.contiguous(), w, b)
    with pytest.raises(ValueError, match="weight must be a 3×3 filter"):
        runtime.study_kernel("Conv1", x, w[:, :, :1, :1].clone(memory_format=torch.channels_last), b)
    with pytest.raises(ValueError, match="bias must be contiguous"):
        runtime.study_kernel("Conv1", x, w, b[:1].expand(9))
