"""The device that `disagg serve` picks."""

import logging

import pytest

from disagg_api.spec_file import parse_spec
from disagg_cli.launcher import devices
from disagg_worker.utils import cuda_driver


@pytest.fixture
def choose(caplog):
    def choose(*overrides, own_cores=False):
        spec = parse_spec({"model": {"name": "m"}}, overrides)
        with caplog.at_level(logging.INFO):
            spec = devices.with_devices(spec, own_cores=own_cores)
        return spec.device_for("prefill"), spec.device_for("decode")

    return choose


@pytest.fixture
def _gpus(monkeypatch):
    monkeypatch.setattr(cuda_driver, "gpu_count", lambda: 2)
    monkeypatch.setattr(devices, "TORCH_TRIAL", "pass")


def test_with_no_gpu_even_several_ranks_run_on_the_cpu(choose, monkeypatch, caplog):
    monkeypatch.setattr(cuda_driver, "LIBRARY", "libabsent.so")
    assert choose("decode.parallel.tensor=3") == ("cpu", "cpu")
    assert "running on the CPU, since there is no GPU to use (NVIDIA's driver" in caplog.text


@pytest.mark.usefixtures("_gpus")
def test_gpus_are_used_unless_a_role_says_otherwise(choose, caplog):
    assert choose() == ("cuda", "cuda")
    assert "running on 2 GPUs" in caplog.text
    assert choose("decode.engine.device=cpu") == ("cuda", "cpu")


@pytest.mark.usefixtures("_gpus")
def test_settings_for_the_cpu_keep_to_it(choose):
    assert choose("model.quantization=int8") == choose(own_cores=True) == ("cpu", "cpu")
    assert choose("engine.kernels=reference", "decode.parallel.tensor=2") == ("cpu", "cpu")


def test_a_gpu_that_torch_cannot_use_is_pointed_out(choose, monkeypatch, caplog):
    monkeypatch.setattr(cuda_driver, "gpu_count", lambda: 1)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert choose() == ("cpu", "cpu")
    (record,) = caplog.records
    assert record.levelname == "WARNING"
    assert "has a GPU, but torch cannot use it" in record.message
    assert "Error: " in record.message
