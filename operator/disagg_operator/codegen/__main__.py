"""Writes the generated files. Run it as a module, from the repository's root."""

from pathlib import Path

from disagg_operator.codegen import crd, reference
from disagg_operator.resources.yaml_text import to_yaml

_NOTICE = "Generated from api/disagg_api/spec by `python -m disagg_operator.codegen`."


def files() -> dict[str, str]:
    made = {"docs/configuration.md": f"<!-- {_NOTICE} -->\n\n{reference.page()}"}
    for definition in (crd.definition(), crd.scaler_definition()):
        # A packaged chart can hold nothing from outside its folder.
        for folder in ("crds", "charts/disagg/crds"):
            path = f"{folder}/{definition['metadata']['name']}.yaml"
            made[path] = f"# {_NOTICE}\n{to_yaml([definition])}"
    return made


if __name__ == "__main__":
    for path, content in files().items():
        Path(path).write_text(content, encoding="utf-8")
