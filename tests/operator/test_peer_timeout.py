"""spec.peerTimeout, from the manifest to the pods."""

import json

import pytest

from disagg_api import rpc
from disagg_api.errors import ConfigError
from disagg_api.spec_file import parse_spec
from tests.operator.test_children import rendered


def mounted(**spec):
    children = rendered(**spec)
    configs = (children.worker_config, children.router_config)
    return [parse_spec(json.loads(c["data"]["spec.json"])["spec"]).peer_timeout_s for c in configs]


def test_workers_and_routers_both_get_it():
    assert mounted(peerTimeout="2m") == [120, 120]
    assert mounted() == [rpc.PING_TIMEOUT_MS / 1000] * 2


@pytest.mark.parametrize("duration", ["500ms", "11m", "999999h"])
def test_one_out_of_range_is_refused(duration):
    with pytest.raises(ConfigError, match=r"peerTimeout.*from 1s to 10m"):
        rendered(peerTimeout=duration)
