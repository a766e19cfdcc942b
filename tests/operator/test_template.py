"""Merging a user's pod template over the operator's."""

import copy

import pytest
from hypothesis import given
from hypothesis import strategies as st

from disagg_api.errors import ConfigError
from disagg_api.spec_file import parse_spec
from disagg_operator.resources.children import render
from disagg_operator.resources.template import merge
from disagg_operator.settings import Settings
from tests.support.properties import seeded
from tests.support.simulated_cluster import OWNER

SHM = {"name": "shm", "emptyDir": {"medium": "Memory"}}


@pytest.mark.parametrize(
    ("base", "patch", "expected"),
    [
        ({"probe": {"a": 1, "b": 2}}, {"probe": {"b": 3}}, {"probe": {"a": 1, "b": 3}}),
        ({"a": 1, "b": {"c": 2}}, {"a": None, "b": {"$patch": "delete"}}, {}),
        ({"a": {"b": 1}}, {"a": {"$patch": "replace", "c": 2}}, {"a": {"c": 2}}),
        ({"args": ["a", "b"]}, {"args": ["c"]}, {"args": ["c"]}),
        ({}, {"limits": {"cpu": 0.5}}, {"limits": {"cpu": "0.5"}}),
        ({}, {"labels": {"env": "prod"}}, {"labels": {"env": "prod"}}),
        (
            {"containers": [{"name": "a", "image": "i", "args": ["x"]}]},
            {"containers": [{"name": "b"}, {"name": "a", "image": "j"}]},
            {"containers": [{"name": "a", "image": "j", "args": ["x"]}, {"name": "b"}]},
        ),
        (
            {"env": [{"name": "A", "value": "1"}, {"name": "B", "value": "2"}]},
            {"env": [{"name": "A", "valueFrom": {}}, {"name": "B", "$patch": "delete"}]},
            {"env": [{"name": "A", "valueFrom": {}}]},
        ),
        (
            {"volumes": [SHM]},
            {"volumes": [{"name": "shm", "emptyDir": {"sizeLimit": "8Gi"}}]},
            {"volumes": [{"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": "8Gi"}}]},
        ),
        (
            {"volumes": [SHM]},
            {"volumes": [{"name": "shm", "nfs": {"path": "/"}}]},
            {"volumes": [{"name": "shm", "nfs": {"path": "/"}}]},
        ),
        (
            {"volumeMounts": [{"name": "a", "mountPath": "/m"}]},
            {"volumeMounts": [{"name": "b", "mountPath": "/m"}]},
            {"volumeMounts": [{"name": "b", "mountPath": "/m"}]},
        ),
    ],
)
def test_a_template_merges_as_a_strategic_merge_patch_does(base, patch, expected):
    inputs = copy.deepcopy((base, patch))
    assert merge(base, patch, "template") == expected
    assert (base, patch) == inputs


@pytest.mark.parametrize(
    ("patch", "words"),
    [
        ({"env": [{"value": "1"}]}, r"template.env\[0\]: give each item its `name`"),
        ({"env": [{"name": "A"}, {"name": "A"}]}, r"template.env\[1\]: an earlier item"),
        ({"$retainKeys": []}, r"template.\$retainKeys: use a field"),
    ],
)
def test_what_cannot_be_merged_is_refused_with_its_path(patch, words):
    with pytest.raises(ConfigError, match=words):
        merge({}, patch, "template")


def test_depth_is_limited():
    patch = {}
    for _ in range(2000):
        patch = {"a": patch}
    with pytest.raises(ConfigError, match="at most 32 deep"):
        merge({}, patch, "template")


_KEYS = ["$patch", "containers", "env", "labels", "limits", "name", "requests", "resources"]
_VALUES = st.recursive(
    st.sampled_from([None, 1, 0.5, "worker", "replace", "delete"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(_KEYS), inner),
    max_leaves=5,
)
_FIELDS = st.dictionaries(st.sampled_from(_KEYS), _VALUES, max_size=2)
_CONTAINERS = _FIELDS.map(lambda fields: {"containers": [fields | {"name": "worker"}]})


@seeded(200)
@given(st.fixed_dictionaries({}, optional={"metadata": _VALUES, "spec": _VALUES | _CONTAINERS}))
def test_any_template_is_rendered_or_refused_with_its_field(template):
    spec = parse_spec({"model": {"name": "m"}, "decode": {"template": template}})
    try:
        outcome = render(OWNER, spec, Settings()).worker_sets["decode"]["kind"]
    except ConfigError as error:
        outcome = str(error)
    assert outcome.startswith(("LeaderWorkerSet", "spec.decode.template"))
