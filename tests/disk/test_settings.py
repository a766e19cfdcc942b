"""The spec's section, its volume, its line in `disagg check`, and what goes into a file's key."""

from dataclasses import replace

import pytest

from disagg_api.errors import ConfigError
from disagg_api.spec.disk import Disk
from disagg_api.spec_file import parse_spec
from disagg_operator.resources.disk import disk_volume
from disagg_worker.core.kv_layout import CacheSpec, KvLayout
from disagg_worker.core.topology import Topology
from disagg_worker.kv_disk.capacity import describe_disk
from disagg_worker.kv_disk.ranks import _scope
from tests.operator.test_children import pod_of, rendered

LAYOUT = KvLayout((CacheSpec(layer=0, width=8, heads=2),), 1, "float32", 16)
LATENT = replace(LAYOUT, caches=(CacheSpec(layer=0, width=32, parts=1),))


def spec_with(kv_cache, **roles):
    return parse_spec({"model": {"name": "m"}, "engine": {"kvCache": kv_cache}, **roles})


@pytest.mark.parametrize(
    ("kv_cache", "words"),
    [
        ({"disk": {}}, "set path or claimName"),
        ({"disk": {"path": "kv"}}, "absolute path"),
        ({"disk": {"path": "/kv", "maxSize": "5GB"}}, "Mi, Gi or Ti"),
        ({"disk": {"path": "/kv", "maxSize": "0Gi"}}, "Mi, Gi or Ti"),
        ({"disk": {"path": "/kv"}, "prefixReuse": False}, "prefixReuse off"),
    ],
)
def test_a_tier_that_cannot_work_is_refused(kv_cache, words):
    with pytest.raises(ConfigError, match=words):
        spec_with(kv_cache)


def test_a_role_changes_one_field_and_a_claim_is_mounted():
    decode = {"engine": {"kvCache": {"disk": {"maxSize": "2Ti"}}}}
    disk = (
        spec_with({"disk": {"claimName": "kv"}}, decode=decode).engine_for("decode").kv_cache.disk
    )
    assert disk.max_bytes == 2 << 40
    children = rendered(engine={"kvCache": {"disk": {"claimName": "kv"}}})
    pod, claim = pod_of(children, "decode"), {"persistentVolumeClaim": {"claimName": "kv"}}
    assert {"name": "kv-cache", **claim} in pod["volumes"]
    mounts = {mount["name"]: mount["mountPath"] for mount in pod["containers"][0]["volumeMounts"]}
    assert (mounts["kv-cache"], mounts["shm"]) == ("/kv-cache", "/dev/shm")
    assert "kv-cache" not in {volume["name"] for volume in pod_of(children, "router")["volumes"]}
    assert disk_volume(Disk(path="/mnt/kv")) == {}


def test_check_counts_equal_shares_once():
    disk = Disk(path="/kv", maxSize="1Mi")
    # A block is 2,048 bytes, and each of its files has a header of 56.
    for layout, files in ((LAYOUT, 2), (LATENT, 1)):
        line = describe_disk(disk, replace(layout, topology=Topology(tensor=2)))
        assert f"holds {(1 << 20) // (2048 + 56 * files) * 16} tokens in 1 MiB" in line
    with pytest.raises(ConfigError, match="maxSize: one block takes"):
        describe_disk(disk, replace(LAYOUT, block_tokens=1 << 14))


def test_a_key_differs_with_all_that_changes_the_bytes():
    two = replace(LAYOUT, topology=Topology(tensor=2))
    others = (replace(LAYOUT, block_tokens=32), replace(LAYOUT, dtype="fp8"), LAYOUT, two)
    scopes = [_scope({}, layout, 0, 0) for layout in others]
    scopes += [_scope({}, two, 1, 0), _scope({"kernels": "reference"}, LAYOUT, 0, 0)]
    assert len(set(scopes)) == len(scopes)
    copies = replace(LATENT, topology=Topology(tensor=2))
    assert _scope({}, copies, 0, 0) == _scope({}, copies, 1, 0)
