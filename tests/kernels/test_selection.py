"""Which back end runs, and on how many cores."""

import os
from pathlib import Path

import pytest

from disagg_api.errors import ConfigError
from disagg_worker.ops.cpu import native
from disagg_worker.ops.selection import select_backend
from disagg_worker.utils.resources import usable_cores


def test_auto_takes_the_fastest_path_that_the_processor_has():
    flags = set(Path("/proc/cpuinfo").read_text().split())
    needs = {
        "avx512": {"avx512_bf16", "avx512vbmi"},
        "avx512vnni": {"avx512_vnni"},
        "avx512f": {"avx512vl"},
        "avx2": {"avx2"},
    }
    best = next((path for path, wanted in needs.items() if wanted <= flags), "portable")
    assert select_backend("auto", None).name == f"cpu-{best}"


@pytest.mark.parametrize("name", ["cpu-portable", "reference"])
def test_a_back_end_can_be_forced(name):
    assert select_backend(name, 1).name == name


def test_a_path_that_cannot_run_lists_those_that_can():
    with pytest.raises(ConfigError, match=r"cpu-neon cannot run here.*cpu-portable"):
        select_backend("cpu-neon", 1)


def test_without_the_library_auto_warns_and_cpu_refuses(monkeypatch, tmp_path, caplog):
    monkeypatch.setattr(native, "library_file", lambda path: tmp_path / path)
    assert select_backend("auto", 1).name == "reference"
    assert "C++17 compiler" in caplog.text
    with pytest.raises(ConfigError, match="not built"):
        select_backend("cpu", 1)


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("", {}, 16),
        ("0::/", {"cpu.max": "max 100000"}, 16),
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "6400000 100000"}, 16),
        ("0::/pod/box", {"pod/cpu.max": "10000 100000", "pod/box/cpu.max": "max 100000"}, 1),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 16),
        (
            "4:memory:/box\n3:cpu,cpuacct:/box",
            {"cpu/cpu.cfs_quota_us": "200000", "cpu/cpu.cfs_period_us": "50000"},
            4,
        ),
    ],
)
def test_threads_default_to_what_affinity_and_quota_allow(
    monkeypatch, tmp_path, groups, files, expected
):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)))
    texts = {"proc/self/cgroup": groups} | {
        f"sys/fs/cgroup/{k}": f"{v}\n" for k, v in files.items()
    }
    for name, text in texts.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert usable_cores(tmp_path) == expected
