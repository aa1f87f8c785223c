import pytest
import ranks
import torch

import wholemem as wm

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request):
    return request.param


@pytest.fixture
def group(device):
    """This process alone, as the default group."""
    return wm.init(device, timeout=60)


def pytest_sessionfinish():
    ranks.stop_all()
