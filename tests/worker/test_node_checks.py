"""What a pod refuses of its node, and what it lets pass."""

import errno
import os
import resource
from types import SimpleNamespace

import pytest
import torch
from huggingface_hub import constants

from disagg_api.errors import ConfigError
from disagg_api.model_files import cache_folder
from disagg_api.spec import merged
from disagg_api.spec_file import parse_spec
from disagg_worker.kv_transfer.transport.ucx_library import with_memlock_advice
from disagg_worker.server import node_checks
from disagg_worker.server.network import NetworkReport
from disagg_worker.server.pod import Pod
from disagg_worker.utils import cuda_driver, rdma

MIB = 1 << 20
GROUP = {"decode": {"nodes": 2, "parallel": {"tensor": 4}}}
ONE_POD = {"decode": {"parallel": {"tensor": 4}}}
real_torch_cuda_major = node_checks.torch_cuda_major


def pod_of(*settings):
    spec = {"model": {"name": "/models/folder"}, "engine": {"device": "cuda"}}
    for each in settings:
        spec = merged(spec, each)
    spec = parse_spec(spec)
    unused = dict.fromkeys(("token", "tls", "termination_log", "neighbours", "leader_host"))
    place = {"host": "127.0.0.1", "port": 1, "http_port": 2, "node": 0, "nodes": spec.decode.nodes}
    return Pod(spec=spec, role="decode", **place, **unused)


def faults(*settings):
    try:
        node_checks.check_node(pod_of(*settings))
    except ConfigError as error:
        return str(error)
    return ""


def put(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


@pytest.fixture(autouse=True)
def node(tmp_path, monkeypatch):
    """A healthy node with a GPU and an RDMA device."""
    node = SimpleNamespace(cuda=(13, 0), memlock=(64 << 10, resource.RLIM_INFINITY), shm=1 << 30)
    put(tmp_path / "sys/mlx5_0/ports/1/state", "4: ACTIVE\n")
    put(tmp_path / "sys/mlx5_1/ports/1/state", "1: DOWN\n")
    put(tmp_path / "dev/uverbs0")
    put(tmp_path / "status", "CapPrm:\t0000000000004000\nCapEff:\t0000000000000000\n")
    for owner, name, value in (
        (rdma, "DEVICES", tmp_path / "sys"),
        (rdma, "VERBS", tmp_path / "dev"),
        (rdma, "PROCESS_STATUS", tmp_path / "status"),
        (resource, "getrlimit", lambda _: node.memlock),
        (resource, "setrlimit", lambda _, limits: setattr(node, "memlock", limits)),
        (cuda_driver, "supported_cuda", lambda: node.cuda),
        (node_checks, "torch_cuda_major", lambda: 13),
        (node_checks, "SHARED_MEMORY", tmp_path),
        (node_checks, "IMEX_CHANNELS", tmp_path / "imex"),
        (node_checks.shutil, "disk_usage", lambda _: SimpleNamespace(free=node.shm)),
        (constants, "HF_HUB_CACHE", str(tmp_path / "hub")),
        (constants, "HF_ASSETS_CACHE", str(tmp_path / "assets")),
    ):
        monkeypatch.setattr(owner, name, value)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))
    return node


def test_a_healthy_node_passes_in_silence_once_the_soft_limit_is_raised(caplog):
    assert faults(GROUP, {"model": {"name": "owner/model"}}) == ""
    assert not caplog.records


def test_only_a_driver_of_an_older_major_version_is_refused(node):
    node.cuda = (12, 2)
    assert "up to 12.2, and torch is built for CUDA 13; install driver 580" in faults()
    assert faults({"engine": {"device": "cpu"}}) == ""
    node.cuda = (14, 0)
    assert faults() == ""


def test_torchs_cuda_is_read_from_its_file():
    assert str(real_torch_cuda_major()) == str(torch.version.cuda).partition(".")[0]


@pytest.mark.parametrize(
    ("code", "fix"),
    [
        (errno.ENOSPC, "free some space"),
        (errno.EROFS, "writable volume"),
        (errno.EACCES, "fsGroup"),
    ],
)
def test_a_failing_write_matters_only_where_one_is_needed(tmp_path, monkeypatch, code, fix):
    def fail(_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "fsync", fail)
    on_the_hub = {"model": {"name": "owner/model"}}
    model, triton = faults(on_the_hub).splitlines()
    assert model.startswith(f"model.name: 'owner/model' must be downloaded, and {tmp_path} cannot")
    assert fix in model
    assert "TRITON_CACHE_DIR" in triton

    put(tmp_path / "triton/hash/kernel.cubin")
    assert faults() == ""
    put(tmp_path / "hub/models--owner--model/snapshots/commit/config.json")
    assert faults(on_the_hub) == ""

    in_a_bucket = {"model": {"name": "s3://bucket/model"}}
    assert fix in faults(in_a_bucket)
    put(cache_folder("s3://bucket/model") / "snapshots/commit/config.json")
    assert faults(in_a_bucket) == ""


def test_the_default_limit_on_locked_memory_is_refused_where_nccl_crosses_pods(node, caplog):
    node.memlock = (8 * MIB, 8 * MIB)
    assert "LimitMEMLOCK=infinity" in faults(GROUP)
    assert faults(ONE_POD) == ""
    assert "ulimit -l" in caplog.text
    assert "LimitMEMLOCK=infinity" in with_memlock_advice("UCX failed")


@pytest.mark.parametrize("way_out", ["limit", "capability", "no device", "nvlink", "sockets"])
def test_a_limit_that_nccl_may_not_meet_is_not_refused(node, tmp_path, monkeypatch, way_out):
    node.memlock = (8 * MIB, 8 * MIB)
    {
        "limit": lambda: setattr(node, "memlock", (8 * MIB, 1024 * MIB)),
        "capability": lambda: put(tmp_path / "status", "CapEff:\t0000000000004000\n"),
        "no device": (tmp_path / "dev/uverbs0").unlink,
        "nvlink": lambda: put(tmp_path / "imex/channel0"),
        "sockets": lambda: monkeypatch.setenv("NCCL_IB_DISABLE", "1"),
    }[way_out]()
    assert faults(GROUP) == ""


def test_too_little_shared_memory_is_refused_across_pods_and_otherwise_a_warning(node, caplog):
    node.shm = 16 * MIB
    assert "--shm-size" in faults(GROUP)
    assert (faults(), caplog.text) == ("", "")
    assert faults(ONE_POD) == ""
    assert "--shm-size" in caplog.text


def report(kv, collectives, *settings):
    transport = SimpleNamespace(routes=SimpleNamespace(names=kv))
    own = SimpleNamespace(peers=SimpleNamespace(routes=lambda: collectives))
    return NetworkReport(pod_of(*settings), transport, own).now()


def test_tcp_is_a_fallback_only_beside_a_port_that_is_up_and_unless_it_was_chosen(tmp_path):
    fast = report({"rc_mlx5/mlx5_0:1"}, {"NET/IB/GDRDMA", "P2P"})
    assert (fast.rdma, fast.fallback) == (["mlx5_0:1"], "")
    assert report({"tcp/eth0"}, {"P2P"}).fallback.startswith("KV moves over tcp/eth0, though")
    assert report({"tcp/socket"}, {"P2P"}, {"engine": {"transport": "tcp"}}).fallback == ""
    assert "NCCL_DEBUG=INFO" in report(set(), {"NET/Socket"}).fallback

    (tmp_path / "sys/mlx5_0").rename(tmp_path / "sys/rdmap16s27")
    assert "cuda-efa" in report(set(), {"NET/Socket"}).fallback
    (tmp_path / "dev/uverbs0").unlink()
    assert "device plugin" in report(set(), {"NET/Socket"}).fallback
    put(tmp_path / "sys/rdmap16s27/ports/1/state", "1: DOWN\n")
    assert report({"tcp/eth0"}, {"NET/Socket"}).fallback == ""
