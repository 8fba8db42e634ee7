import gc

import pytest
import torch
from oracle import PRECISIONS, following

from vggkernels import runtime

HAS_GPU = runtime.HAS_CUDA and torch.cuda.is_available()
HAS_HOPPER = HAS_GPU and torch.cuda.get_device_capability() == (9, 0)
MOST_CACHED_BYTES = 2 << 30


def pytest_runtest_setup(item):
    if not HAS_GPU and (item.get_closest_marker("gpu") or item.get_closest_marker("hopper")):
        pytest.skip("needs a CUDA GPU and a build with nvcc")
    if not HAS_HOPPER and item.get_closest_marker("hopper"):
        pytest.skip("needs a GPU of compute capability 9.0")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def memory_returned():
    """Parallel workers share one GPU, and each would keep what its largest test needed."""
    yield
    if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > MOST_CACHED_BYTES:
        gc.collect()
        torch.cuda.empty_cache()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(params=PRECISIONS)
def precision(request):
    """Each precision's name, with PyTorch's flags set for it."""
    with following(request.param):
        yield request.param


@pytest.fixture
def dtype(precision):
    return PRECISIONS[precision]
