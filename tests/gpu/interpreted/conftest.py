import pytest

from disagg_worker.executor import gpu_startup
from tests.gpu.fixtures import check_kernels, expected, jobs, model, reference  # noqa: F401
from tests.gpu.strict_device import StrictDevice, defer_triton_launches


@pytest.fixture(scope="session", autouse=True)
def _strict():
    with pytest.MonkeyPatch.context() as patch:
        defer_triton_launches(patch)
        patch.setattr(gpu_startup, "open_device", lambda name: StrictDevice())
        yield
