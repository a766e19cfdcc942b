"""Runs what needs Triton's interpreter, and `make gpu-check` as a bare host would."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.gpu.check import PARTS

ROOT = Path(__file__).parents[2]
# What the project installs, and a GPU host that has only torch's world does not.
ABSENT = ("pydantic", "ucxx", "grpc_health", "orjson", "kopf", "kubernetes_asyncio", "openai")


def run(command, **environment):
    return subprocess.run(
        command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True
    )


def gpu_check(*arguments, **environment):
    # Under `make test ARGS=...`, those arguments would be passed on.
    return run(["make", "-s", "gpu-check", "ARGS=", *arguments], **environment)


def test_the_gpu_path_holds_on_a_strict_stand_in_for_cuda():
    command = [sys.executable, "-m", "pytest", "-q", "tests/gpu/interpreted"]
    result = run(command, DISAGG_GPU_TESTS="1", TRITON_INTERPRET="1")
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.long
def test_gpu_check_runs_without_the_packages_that_a_bare_host_lacks(tmp_path):
    for name in ABSENT:
        (tmp_path / f"{name}.py").write_text(
            f"raise ModuleNotFoundError('no {name}', name='{name}')"
        )
    result = gpu_check(
        f"PYTHON={sys.executable}",
        "ARGS=--toy",
        PYTHONPATH=str(tmp_path),
        PYTEST_ADDOPTS="-p no:asyncio",
    )
    assert result.returncode == 0, result.stdout + result.stderr
    out = result.stdout
    assert out.count(": passed (") == len(PARTS)
    for kind in ("Decode attention", "MLA decode"):
        assert len(re.findall(rf"{kind}.*% of the roofline; target 85%: (met|MISSED)", out)) == 2
    for kind in ("Prefill attention", "MLA prefill"):
        assert re.search(rf"{kind}.*torch's fastest \(\w+\); target 95%: (met|MISSED)", out)
    assert out.count("Sampling") == 4
    assert re.search(r"Multiply, static FP8.*target 90% of scaled_mm: (met|MISSED)", out)
    assert out.count("Experts, ") == 3
    assert re.search(r"host overhead.*\nplain.*\nno overlap.*\ngrammar  .*\n3 drafts", out)
    assert "one-shot us" in out


def test_gpu_check_without_a_gpu_says_so():
    result = gpu_check(f"PYTHON={sys.executable}", CUDA_VISIBLE_DEVICES="")
    assert result.returncode != 0
    assert "gpu-check needs an NVIDIA GPU" in result.stderr
    assert "Traceback" not in result.stderr
