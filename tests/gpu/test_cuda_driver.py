"""The calls into NVIDIA's driver, against a library with the same C signatures."""

import subprocess

import pytest

from disagg_api.errors import ConfigError
from disagg_worker import cuda_driver
from disagg_worker.transport import open_transport

DRIVER = """
#include <stddef.h>
#include <stdlib.h>
static void *const CONTEXT = (void *)0x7f0000001234;
extern "C" {
int cuInit(unsigned flags) { return getenv("NO_DEVICE") ? 100 : flags; }
int cuDeviceGetCount(int *count) { *count = 8; return 0; }
int cuDeviceGet(int *device, int ordinal) { *device = 7; return ordinal; }
int cuDeviceTotalMem_v2(size_t *bytes, int device) { *bytes = 80UL << 30; return device != 7; }
int cuDevicePrimaryCtxRetain(void **context, int device) { *context = CONTEXT; return device != 7; }
int cuCtxSetCurrent(void *context) { return context != CONTEXT; }
}
"""


@pytest.fixture(scope="module", autouse=True)
def _driver(tmp_path_factory):
    library = tmp_path_factory.mktemp("driver") / "driver.so"
    command = ["g++", "-shared", "-fPIC", "-x", "c++", "-", "-o", library]
    subprocess.run(command, input=DRIVER, text=True, check=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cuda_driver, "LIBRARY", str(library))
        yield
    cuda_driver._primary_context.cache_clear()


def test_sizes_and_pointers_keep_all_their_bits():
    assert cuda_driver.total_memory_bytes() == 80 << 30
    assert cuda_driver.gpu_count() == 8
    cuda_driver.enter_context()


def test_a_driver_with_no_device_is_a_config_error(monkeypatch):
    monkeypatch.setenv("NO_DEVICE", "1")
    with pytest.raises(ConfigError, match="cuInit gives CUDA error 100"):
        cuda_driver.total_memory_bytes()


async def test_a_ucx_that_cannot_reach_the_gpu_is_refused_at_start_up(monkeypatch):
    monkeypatch.setattr(
        "disagg_worker.transport.ucx_library.device_settings", lambda *_: {"TLS": "sysv"}
    )
    with pytest.raises(ConfigError, match="no cuda_copy"):
        await open_transport("ucx", "127.0.0.1", "cuda")
