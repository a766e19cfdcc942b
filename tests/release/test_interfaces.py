"""The CRD, the proto, the flags, the routes, the metrics and the public names stay as recorded."""

import pytest

from tests.release import interfaces

SIZE = {"type": "integer", "maximum": 8, "default": 1, "description": "How many."}
MODE = {"type": "string", "enum": ["a", "b"]}


@pytest.fixture(scope="module")
def current():
    return interfaces.current()


@pytest.mark.parametrize("name", ["crd", "proto", "flags", "routes", "metrics", "python"])
def test_an_interface_is_as_recorded(current, name):
    recorded = interfaces.recorded(name)
    if problem := interfaces.breaks(recorded, current[name]):
        pytest.fail(problem, pytrace=False)
    if added := sorted(current[name] - recorded):
        advice = "These are new. Run `make record-interfaces`, and commit the result."
        pytest.fail("\n".join([*added, advice]), pytrace=False)


@pytest.mark.parametrize(
    ("fields", "required", "is_a_break"),
    [
        ({"size": SIZE, "mode": MODE, "new": SIZE}, [], False),
        ({"size": SIZE | {"description": "A count."}, "mode": MODE}, [], False),
        ({"size": SIZE, "mode": MODE | {"enum": ["a", "b", "c"]}}, [], False),
        ({"size": SIZE}, [], True),
        ({"size": SIZE, "mode": MODE, "new": SIZE}, ["new"], True),
        ({"size": SIZE | {"minimum": 1}, "mode": MODE}, [], True),
        ({"size": SIZE | {"default": 2}, "mode": MODE}, [], True),
        ({"size": SIZE | {"enum": [1]}, "mode": MODE}, [], True),
        ({"size": SIZE, "mode": MODE | {"enum": ["a"]}}, [], True),
    ],
)
def test_a_break_is_told_from_an_addition(fields, required, is_a_break):
    def lines(fields, required):
        return set(interfaces.schema_lines("spec", {"properties": fields, "required": required}))

    before = lines({"size": SIZE, "mode": MODE}, [])
    assert bool(interfaces.breaks(before, lines(fields, required))) == is_a_break
