"""Other projects' objects in our examples, against those projects' own CRDs."""

import os
from pathlib import Path

import jsonschema
import pytest
import yaml

from tests.support.examples import PLATFORM_EXAMPLES, is_foreign, objects_in

OBJECTS = [each for file in PLATFORM_EXAMPLES for each in objects_in(file) if is_foreign(each)]


def closed(schema):
    """Refuses unknown fields, as `kubectl apply` does. A null keyword is absent, as in Go."""
    schema = {keyword: value for keyword, value in schema.items() if value is not None}
    if "items" in schema:
        return schema | {"items": closed(schema["items"])}
    if "properties" not in schema:
        return schema
    fields = {name: closed(inner) for name, inner in schema["properties"].items()}
    return schema | {"properties": fields, "additionalProperties": False}


@pytest.fixture(scope="module")
def schemas():
    if not (folder := os.environ.get("PLATFORM_CRDS")):
        pytest.fail("set PLATFORM_CRDS to a folder of Gateway API's, Kueue's and OpenShift's CRDs")
    files = Path(folder).glob("*.yaml")
    specs = [yaml.load(file.read_bytes(), yaml.CSafeLoader)["spec"] for file in files]
    return {
        (f"{spec['group']}/{version['name']}", spec["names"]["kind"]): jsonschema.Draft4Validator(
            closed(version["schema"]["openAPIV3Schema"])
        )
        for spec in specs
        for version in spec["versions"]
        if version["served"]
    }


@pytest.mark.parametrize("item", OBJECTS, ids=lambda item: item["kind"])
def test_an_object_fits_its_crd_and_would_not_with_a_misspelt_field(schemas, item):
    schema = schemas[item["apiVersion"], item["kind"]]
    schema.validate(item)
    assert not schema.is_valid(item | {"spec": item["spec"] | {"misspelt": 1}})
