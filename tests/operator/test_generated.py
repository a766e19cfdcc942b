"""The CRD, the chart's defaults and the reference page follow the code."""

import json
from pathlib import Path

import jsonschema
import pytest
import yaml

from disagg_api import __version__
from disagg_api.spec import ROLES, Spec
from disagg_operator.codegen import __main__ as generate
from disagg_operator.codegen import crd
from disagg_operator.settings import Settings

ROOT = Path(__file__).parents[2]
CHART = ROOT / "charts" / "disagg"


def fields(schema, path=""):
    for name, inner in schema.get("properties", {}).items():
        yield f"{path}.{name}", inner
        yield from fields(inner.get("items", inner), f"{path}.{name}")


def defaulted(value, schema):
    """As the API server stores it."""
    if "properties" not in schema:
        return value
    given = {
        name: each["default"] for name, each in schema["properties"].items() if "default" in each
    }
    return {
        name: defaulted(inner, schema["properties"][name])
        for name, inner in (given | value).items()
    }


@pytest.mark.parametrize(("path", "content"), generate.files().items(), ids=list(generate.files()))
def test_a_generated_file_is_current(path, content):
    is_current = (ROOT / path).read_text(encoding="utf-8") == content
    assert is_current, "run `python -m disagg_operator.codegen`"


@pytest.mark.parametrize("definition", [crd.definition, crd.scaler_definition])
def test_every_field_has_a_type_and_words_for_kubectl_explain(definition):
    root = definition()["spec"]["versions"][0]["schema"]["openAPIV3Schema"]
    for part in ("spec", "status"):
        for path, field in fields(root["properties"][part], part):
            assert field.keys() >= {"type", "description"}, path
            assert not field.keys() & {"$ref", "anyOf", "const", "title"}, path


def test_the_api_servers_defaults_are_the_specs_and_never_override_the_shared_engine():
    written = {
        "model": {"name": "m"},
        "engine": {"maxBatchSize": 8, "kvCache": {"blockSize": 32}},
        "decode": {"engine": {"kvCache": {"prefixReuse": False}}},
    }
    stored = defaulted(written, crd.spec_schema())
    assert stored["router"]["maxQueue"] == 256
    before, after = Spec.model_validate(written), Spec.model_validate(stored)
    assert after.model_dump() == before.model_dump()
    for role in ROLES:
        assert after.engine_for(role).model_dump() == before.engine_for(role).model_dump()


def test_the_chart_has_this_releases_version_and_images():
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    assert (chart["version"], chart["appVersion"]) == (__version__, __version__)
    settings = Settings()
    assert yaml.safe_load((CHART / "values.yaml").read_text())["images"] == {
        "control": settings.control_image,
        "worker": settings.worker_image,
        "cudaWorker": settings.cuda_worker_image,
    }


def test_the_values_schema_takes_the_defaults_and_refuses_a_misspelt_value():
    values = yaml.safe_load((CHART / "values.yaml").read_text())
    schema = json.loads((CHART / "values.schema.json").read_text())
    jsonschema.validate(values, schema)
    with pytest.raises(jsonschema.ValidationError, match="replica"):
        jsonschema.validate(values | {"replica": 2}, schema)


def test_the_operator_folder_does_not_shadow_the_standard_library():
    assert not (ROOT / "operator" / "__init__.py").exists()
