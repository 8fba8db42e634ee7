"""Every sample and every error input that PyTorch's own operator database has for our seven functions."""

import pytest
import torch
import torch.nn.functional as F
from oracle import following

import vggkernels as vk
from vggkernels import functional

pytestmark = [pytest.mark.parametrize("name", functional.__all__), pytest.mark.filterwarnings("ignore")]

SIGN_DRAWS = 32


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


def results(function, arguments, options, upstream):
    """The output and, given its gradient, those of the tensors."""
    output = function(*arguments, **options)
    tensors = list(filter(torch.is_tensor, arguments))
    return [output, *(() if upstream is None else torch.autograd.grad(output, tensors, upstream))]


def exact_results(function, arguments, options, upstream):
    return results(function, [exact(each) for each in arguments], options, exact(upstream))


def largest(tensor):
    return tensor.abs().max().item() if tensor.numel() else 0


def two_roundings(want, dtype):
    """At the scale of the largest value."""
    unit = max(torch.finfo(dtype).eps, 1e-14) if dtype.is_floating_point or dtype.is_complex else 0
    return (8 if unit < 1e-6 else 2) * unit * largest(want)


def with_random_signs(value):
    if not torch.is_tensor(value):
        return value
    signs = torch.randint(2, value.shape) * 2 - 1
    return (exact(value).detach() * signs).to(value).requires_grad_(value.requires_grad)


def pytorchs_error(function, arguments, options, upstream, index):
    """Its largest in one result, over sums of the same terms with other signs: on a single sum it may be lucky."""
    errors = []
    for _ in range(SIGN_DRAWS):
        call = (function, [with_random_signs(each) for each in arguments], options, with_random_signs(upstream))
        errors.append(largest(exact(results(*call)[index]) - exact_results(*call)[index]))
    return max(errors)


def check_sample(name, sample, dtype):
    stock, arguments, upstream = getattr(F, name), [sample.input, *sample.args], None
    if sample.input.requires_grad:
        shape = exact_results(stock, arguments, sample.kwargs, None)[0].shape
        upstream = torch.testing.make_tensor(shape, dtype=dtype, device=sample.input.device)
    call = (arguments, sample.kwargs, upstream)
    pairs = zip(results(getattr(vk, name), *call), exact_results(stock, *call), strict=True)
    for index, (got, want) in enumerate(pairs):
        assert (got.dtype, got.shape) == (dtype, want.shape)
        error = largest(exact(got) - want)
        if not error <= two_roundings(want, dtype):  # a lone sum that cancels is far smaller than its terms
            theirs = pytorchs_error(stock, *call, index)
            assert error <= 2 * theirs, f"ours {error:.2e}, PyTorch's {theirs:.2e} in result {index} of {sample}"


def test_samples_and_their_gradients(database, name, device):
    entry, count = database[name], 0
    for dtype in sorted(entry.supported_dtypes(device), key=str):
        for sample in entry.sample_inputs(device, dtype, requires_grad=dtype.is_floating_point or dtype.is_complex):
            with following("fp32"):
                check_sample(name, sample, dtype)
            count += 1
    assert count >= 50


def test_error_inputs_raise(database, name, device):
    entry = database[name]
    if entry.error_inputs_func is None:
        pytest.skip("PyTorch lists no error input for this function")
    for sample in (error.sample_input for error in entry.error_inputs(device)):
        with pytest.raises((TypeError, ValueError), match=r"bias|stride|padding|dilation|weight|groups|input"):
            getattr(vk, name)(sample.input, *sample.args, **sample.kwargs)
