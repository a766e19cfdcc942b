"""How `disagg serve --own-cores` divides a machine."""

import os

import pytest

from disagg_api.errors import ConfigError
from disagg_api.spec_file import parse_spec
from disagg_cli.launcher import devices


def divide(count, *overrides):
    return devices.divide_cores(parse_spec({"model": {"name": "m"}}, overrides), range(count))


@pytest.mark.parametrize(
    ("count", "overrides", "expected"),
    [
        (2, [], {"prefill-0": {0}, "decode-0": {1}}),
        (5, ["decode.replicas=2"], {"prefill-0": {0, 1}, "decode-0": {2, 3}, "decode-1": {4}}),
        (4, ["decode.engine.threads=3"], {"prefill-0": {0}, "decode-0": {1, 2, 3}}),
        (8, ["engine.threads=2"], {"prefill-0": {0, 1}, "decode-0": {2, 3}}),
        (2, ["prefill.engine.device=cuda"], {"decode-0": {0, 1}}),
    ],
)
def test_a_worker_gets_its_threads_or_a_share_of_the_rest(count, overrides, expected):
    given = divide(count, *overrides)
    assert {f"{role}-{index}": each for (role, index), each in given.items()} == expected


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("decode.replicas=2", "need 3 cores, and there are 2"),
        ("prefill.engine.threads=2", "need 3 cores, and there are 2"),
        ("engine.device=cuda", "no worker computes on the CPU"),
    ],
)
def test_what_cannot_be_divided_is_refused(override, expected):
    with pytest.raises(ConfigError, match=expected):
        divide(2, override)


@pytest.mark.parametrize(("quota", "expected"), [(4, [0, 2, 1, 3]), (2, [0, 2])])
def test_hardware_threads_of_one_core_stay_together(tmp_path, monkeypatch, quota, expected):
    for cpu in range(4):
        (topology := tmp_path / f"cpu{cpu}" / "topology").mkdir(parents=True)
        (topology / "physical_package_id").write_text("0\n")
        (topology / "core_id").write_text(f"{cpu % 2}\n")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 2, 3})
    monkeypatch.setattr(devices, "usable_cores", lambda: quota)
    assert devices.cores_to_divide(tmp_path) == expected
