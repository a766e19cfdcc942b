"""Telling an edited child from an untouched one."""

import copy

import pytest

from disagg_operator.controller import drift

WANTED = {
    "apiVersion": "v1",
    "kind": "Service",
    "metadata": {"name": "chat", "namespace": "team", "labels": {"app": "chat"}},
    "spec": {"selector": {"app": "chat"}, "ports": [{"name": "http", "port": 8000}]},
}
PORT = 'k:{"port":8000,"protocol":"TCP"}'
FIELDS = {
    "f:metadata": {"f:labels": {"f:app": {}}},
    "f:spec": {"f:selector": {}, "f:ports": {PORT: {".": {}, "f:name": {}, "f:port": {}}}},
}


def stored(fields=FIELDS, manager="disagg-operator"):
    item = copy.deepcopy(drift.stamped(WANTED))
    item["spec"]["ports"][0]["protocol"] = "TCP"
    entry = {"manager": manager, "operation": "Apply", "fieldsV1": fields}
    item["metadata"]["managedFields"] = [entry]
    return item


def test_defaults_that_the_server_adds_are_no_drift():
    assert drift.is_current(WANTED, stored())


def test_a_field_that_we_no_longer_want_is_drift():
    assert not drift.is_current(WANTED | {"spec": {"selector": {"app": "chat"}}}, stored())


def test_fields_that_only_another_manager_holds_are_drift():
    assert not drift.is_current(WANTED, stored(manager="kubectl"))


@pytest.mark.parametrize(
    "path",
    [
        ("f:metadata",),
        ("f:spec", "f:selector"),
        ("f:spec", "f:ports"),
        ("f:spec", "f:ports", PORT, "f:name"),
    ],
)
def test_a_field_that_an_edit_took_from_us_is_drift(path):
    fields = parent = copy.deepcopy(FIELDS)
    for step in path[:-1]:
        parent = parent[step]
    del parent[path[-1]]
    assert not drift.is_current(WANTED, stored(fields))
