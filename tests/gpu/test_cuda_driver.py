"""The calls into NVIDIA's driver, against a library with the same C signatures."""

import ctypes
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest.mock import Mock

import pytest
import torch

from disagg_api.errors import ConfigError
from disagg_worker.executor.device import open_device
from disagg_worker.kv_transfer.transport import open_transport
from disagg_worker.kv_transfer.transport.interface import DeviceBuffer
from disagg_worker.kv_transfer.transport.nixl_library import DeviceWindow
from disagg_worker.kv_transfer.transport.ucx_library import SetupThread
from disagg_worker.server import startup
from disagg_worker.utils import cuda_driver

DRIVER = """
#include <stddef.h>
#include <stdlib.h>
#include <string.h>
static char *const CONTEXT = (char *)0x7f0000001234;
static thread_local long current = -1;
static void *const STREAM = (void *)0x7f0000005678;
static struct { void *to, *from; size_t bytes; } queued[32];
static int queue_length;
extern "C" {
int allocations;
int cuMemAlloc_v2(void **address, size_t size) { allocations++; return !(*address = malloc(size)); }
int cuMemFree_v2(void *address) { allocations--; free(address); return 0; }
int cuCtxGetStreamPriorityRange(int *least, int *greatest) { *least = 0; *greatest = -5; return 0; }
int cuStreamCreateWithPriority(void **stream, unsigned flags, int priority) {
  *stream = STREAM;
  return flags != 1 || priority != -5;
}
int cuMemcpyDtoDAsync_v2(void *to, void *from, size_t bytes, void *stream) {
  queued[queue_length++] = {to, from, bytes};
  return stream != STREAM;
}
int cuStreamSynchronize(void *stream) {
  for (int i = 0; i < queue_length; i++) memcpy(queued[i].to, queued[i].from, queued[i].bytes);
  queue_length = 0;
  return stream != STREAM;
}
int cuInit(unsigned flags) { return getenv("NO_DEVICE") ? 100 : flags; }
int cuDriverGetVersion(int *version) { *version = 12020; return 0; }
int cuDeviceGetCount(int *count) { *count = 8; return 0; }
int cuDeviceGet(int *device, int ordinal) { *device = 70 + ordinal; return ordinal > 7; }
int cuDeviceTotalMem_v2(size_t *bytes, int device) { *bytes = (10UL + device) << 30; return 0; }
int cuDevicePrimaryCtxRetain(char **context, int device) { *context = CONTEXT + device; return 0; }
int cuCtxSetCurrent(char *context) { current = context - CONTEXT - 70; return current >> 3 != 0; }
int current_gpu() { return current; }
int cuMemGetInfo_v2(size_t *free, size_t *total) {
  *free = 75UL << 30, *total = 80UL << 30;
  return current < 0;
}
int cuDeviceGetP2PAttribute(int *value, int attribute, int from, int to) {
  *value = from / 2 == to / 2;
  return attribute != 3 || from == to;
}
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
    cuda_driver._copy_stream.cache_clear()


def test_sizes_and_pointers_keep_all_their_bits():
    assert cuda_driver.total_memory_bytes() == 80 << 30
    assert cuda_driver.gpu_count() == 8
    assert cuda_driver.supported_cuda() == (12, 2)
    cuda_driver.enter_context()
    assert cuda_driver.used_memory_bytes() == 5 << 30


def current_gpu():
    return ctypes.CDLL(cuda_driver.LIBRARY).current_gpu()


async def test_every_thread_of_a_rank_that_calls_the_driver_is_on_its_gpu(monkeypatch):
    monkeypatch.setattr(cuda_driver, "_selected", 3)
    assert cuda_driver.total_memory_bytes() == 83 << 30
    assert [cuda_driver.has_atomics_to(gpu) for gpu in (2, 4)] == [True, False]
    transport = await open_transport("tcp", "127.0.0.1", "cuda")
    await transport.close()
    assert current_gpu() == 3
    assert await SetupThread("links", cuda=True).build(current_gpu) == 3

    def load(*arguments):
        raise LookupError(current_gpu())

    monkeypatch.setattr(startup, "_load", load)
    monkeypatch.setattr(startup.RuntimeSettings, "from_spec", lambda *_: None)
    monkeypatch.setattr(startup, "ModelFinder", lambda *_: None)
    with pytest.raises(LookupError, match="3"):
        await startup.load_rank(Mock(device="cuda"), 3, transport, None, print)


def test_a_stream_selects_its_gpu_on_whichever_thread_calls_it(monkeypatch):
    thread, gpu = threading.local(), torch.device("cuda", 3)

    def on_its_gpu(*arguments):
        assert thread.gpu == gpu

    event = Mock(record=on_its_gpu, synchronize=on_its_gpu)
    cuda = Mock(set_device=partial(setattr, thread, "gpu"), stream=on_its_gpu)
    cuda.Event.return_value = event
    monkeypatch.setattr(torch, "cuda", cuda)
    monkeypatch.setattr(cuda_driver, "_selected", 3)

    def on_a_new_thread(call):
        with ThreadPoolExecutor(1) as executor:
            return executor.submit(call).result()

    stream = open_device("cuda").stream()
    cuda.Stream.assert_called_once_with(gpu, 0)
    on_a_new_thread(stream.current)
    on_a_new_thread(on_a_new_thread(stream.record))


def test_a_driver_with_no_device_is_a_config_error(monkeypatch):
    monkeypatch.setenv("NO_DEVICE", "1")
    with pytest.raises(ConfigError, match="cuInit gives CUDA error 100"):
        cuda_driver.total_memory_bytes()


async def test_a_ucx_that_cannot_reach_the_gpu_is_refused_at_start_up(monkeypatch):
    monkeypatch.setattr(
        "disagg_worker.kv_transfer.transport.ucx_library.device_settings",
        lambda *_: {"TLS": "sysv"},
    )
    with pytest.raises(ConfigError, match="no cuda_copy"):
        await open_transport("ucx", "127.0.0.1", "cuda")


def test_a_nixl_that_cannot_reach_the_gpu_is_refused_at_start_up():
    code = (
        "import asyncio; from disagg_worker.utils import cuda_driver\n"
        "from disagg_worker.kv_transfer import transport\n"
        f"cuda_driver.LIBRARY = {cuda_driver.LIBRARY!r}\n"
        "asyncio.run(transport.open_transport('nixl', '127.0.0.1', 'cuda'))"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "ConfigError: engine.transport: NIXL cannot start on GPU memory" in result.stderr


def test_a_window_on_the_gpu_has_copied_by_the_time_it_returns_and_is_freed():
    allocations = ctypes.c_int.in_dll(ctypes.CDLL(cuda_driver.LIBRARY), "allocations")
    memory = ctypes.create_string_buffer(b"abcdef------", 12)
    whole = DeviceBuffer(ctypes.addressof(memory), 12, memory)
    window = DeviceWindow()
    window.fill(1, [whole[4:6], whole[:3]])
    window.fill(2, [whole[6:]])
    window.drain(1, [whole[11:], whole[6:10]])
    assert (memory.raw, allocations.value) == (b"abcdeffabc-e", 1)
    del window
    assert allocations.value == 0
