"""How `disagg serve` shares out a machine, and what `disagg worker` makes of its place."""

import pytest

from disagg_api import rpc
from disagg_api.spec_file import parse_spec
from disagg_cli.launcher.devices import GpuAssignment
from disagg_worker.utils import cuda_driver


def spec(device):
    roles = {"prefill": {"parallel": {"tensor": 2}}, "decode": {"replicas": 2}}
    return parse_spec({"model": {"name": "m"}, "engine": {"device": device}} | roles, [])


def test_on_the_cpu_every_rank_is_a_neighbour():
    sharing = GpuAssignment(spec("cpu"))
    assert (sharing.neighbours("decode"), sharing.next_environment("decode")) == (4, {})


@pytest.mark.parametrize(
    ("visible", "count", "gpus", "neighbours"),
    [
        (None, 8, ["0,1", "2", "3"], 1),
        ("GPU-a,5,7", 3, ["GPU-a,5", "7", "GPU-a"], 2),
        (None, 1, ["0", "0", "0"], 4),
    ],
)
def test_ranks_share_a_gpu_only_if_there_are_too_few(monkeypatch, visible, count, gpus, neighbours):
    monkeypatch.setattr(cuda_driver, "gpu_count", lambda: count)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    sharing = GpuAssignment(spec("cuda"))
    given = [sharing.next_environment(role) for role in ("prefill", "decode", "decode")]
    assert [each["CUDA_VISIBLE_DEVICES"] for each in given] == gpus
    assert sharing.neighbours("prefill") == neighbours


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--nodes=3"], "3 must divide decode's parallel.tensor times parallel.pipeline, 4"),
        (["--node=1"], "--node (LWS_WORKER_INDEX): 1 must be below --nodes, 1"),
        (["--nodes=2", "--node=1"], "--leader (LWS_LEADER_ADDRESS)"),
        (["--host=0.0.0.0"], "give a real one"),
    ],
)
def test_a_worker_refuses_a_place_that_its_group_lacks(
    disagg, spec_file, model, monkeypatch, flags, expected
):
    monkeypatch.setenv(rpc.TOKEN_VARIABLE, "secret")
    file = spec_file(model, decode={"parallel": {"tensor": 4}})
    result = disagg("worker", "--role=decode", "-f", file, *flags)
    assert result.exit_code == 2
    assert expected in result.stderr
