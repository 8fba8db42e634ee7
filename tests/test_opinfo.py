"""Every sample and every error input that PyTorch's own operator database has for our seven functions."""

import pytest
import torch
import torch.nn.functional as F
from oracle import following

import vggkernels as vk
from vggkernels import functional

pytestmark = [pytest.mark.parametrize("name", functional.__all__), pytest.mark.filterwarnings("ignore")]


@pytest.fixture(scope="module")
def database():
    pytest.importorskip("expecttest")
    with torch.backends.__allow_nonbracketed_mutation():  # the import would lock torch.backends' flags
        from torch.testing._internal.common_methods_invocations import op_db
    return {entry.name.removeprefix("nn.functional."): entry for entry in op_db if not entry.variant_test_name}


def exact(value):
    if not torch.is_tensor(value):
        return value
    wide = torch.cdouble if value.is_complex() else torch.double if value.is_floating_point() else value.dtype
    return value.detach().to(wide).cpu().requires_grad_(value.requires_grad)


def assert_close(got, want, dtype):
    """Two roundings, at the scale of the largest value or of one operand, as a lone sum may cancel."""
    assert got.dtype == dtype
    unit = max(torch.finfo(dtype).eps, 1e-14) if got.is_floating_point() or got.is_complex() else 0
    allowed = (8 if unit < 1e-6 else 2) * unit * max(want.abs().max().item(), 9) if want.numel() else 0
    torch.testing.assert_close(exact(got), want, rtol=0, atol=allowed)


def test_samples_and_their_gradients(database, name, device):
    entry, count = database[name], 0
    for dtype in sorted(entry.supported_dtypes(device), key=str):
        trains = dtype.is_floating_point or dtype.is_complex
        for sample in entry.sample_inputs(device, dtype, requires_grad=trains):
            arguments = [sample.input, *sample.args]
            doubles = [exact(each) for each in arguments]
            with following("fp32"):
                got, want = getattr(vk, name)(*arguments, **sample.kwargs), getattr(F, name)(*doubles, **sample.kwargs)
            assert_close(got, want, dtype)
            count += 1
            if trains:
                upstream = torch.testing.make_tensor(got.shape, dtype=dtype, device=device)
                ours = torch.autograd.grad(got, list(filter(torch.is_tensor, arguments)), upstream)
                theirs = torch.autograd.grad(want, list(filter(torch.is_tensor, doubles)), exact(upstream))
                for pair in zip(ours, theirs, strict=True):
                    assert_close(*pair, dtype)
    assert count >= 50


def test_error_inputs_raise(database, name, device):
    entry = database[name]
    if entry.error_inputs_func is None:
        pytest.skip("PyTorch lists no error input for this function")
    for sample in (error.sample_input for error in entry.error_inputs(device)):
        with pytest.raises((TypeError, ValueError), match=r"bias|stride|padding|dilation|weight|groups|input"):
            getattr(vk, name)(sample.input, *sample.args, **sample.kwargs)
