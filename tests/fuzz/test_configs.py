"""Changed spec files, `--set` arguments and TensorRT-LLM configs: each works or is refused."""

import contextlib
import functools
import json
from pathlib import Path

import pytest
import yaml

from disagg_api.errors import ConfigError
from disagg_api.spec_file import documents, load_manifest, parse_spec
from disagg_api.spec_file.fields import FIELDS
from disagg_cli.trtllm.keys import ALL_KEYS
from disagg_operator.resources.children import render
from disagg_operator.settings import Settings
from tests.fuzz.mutations import TEXTS, cases, mutated, pick_value, spliced
from tests.support.simulated_cluster import OWNER
from tests.support.trtllm import import_text

ROOT = Path(__file__).parents[2]
EXAMPLES = [file.read_text() for file in sorted(ROOT.glob("examples/*.yaml"))]
TRTLLM = [file.read_text() for file in sorted(ROOT.glob("tests/cli/trtllm_samples/*.yaml"))]
PATHS = sorted(".".join(path[1:]) for path in FIELDS if path[1:])
POD_NAMES = ["spec", "metadata", "containers", "name", "resources", "limits", "labels", "$patch"]
NAMES = sorted({path[-1] for path in FIELDS} | {*POD_NAMES, "delete", "replace", "5s"})
CONTAINER = {"name": "worker", "env": [{"name": "A"}], "resources": {"limits": {"cpu": "1"}}}
TEMPLATE = {"metadata": {"labels": {"a": "b"}}, "spec": {"containers": [CONTAINER], "volumes": []}}
YAML = ["&a ", "*a", "<<: ", "? ", "- ", ": ", "---\n", "...\n", "|\n", ">9\n", "\t", "'", '"', "~"]
YAML += ["!!set ", "!!int ", "!!float ", "!!map ", "!!seq ", "!!str ", "!!bool ", "!!null ", "!x "]
YAML += ["%YAML 9.9\n", "0x_", "0b", "1e999", ".nan", '"\\U99999999"', '"\\ud800"', "9" * 5000]
YAML += ["\x85", "\ufeff", "\xa0", "=", *TEXTS]


@functools.cache
def parsed(text):
    return next(yaml.safe_load_all(text))


def changed_text(rng, text, names):
    if rng.random() < 0.5:
        return json.dumps(mutated(rng, parsed(text), names))
    for _ in range(rng.randint(1, 3)):
        text = spliced(rng, text, YAML)
    return text


def check_all(count, make, use):
    accepted = 0
    for rng in cases(count):
        made = make(rng)
        try:
            with contextlib.suppress(ConfigError):
                use(made)
                accepted += 1
        except Exception as error:
            error.add_note(f"The input: {made!r:.3000}")
            raise
    assert 0.03 < accepted / len(cases(count)) < 0.97


def deploy_on_paper(spec):
    """Pods must be able to read what the operator gives them."""
    children = render(OWNER, spec, Settings())
    for config in (children.worker_config, children.router_config):
        try:
            parse_spec(json.loads(config["data"]["spec.json"].encode())["spec"])
        except ConfigError as error:
            raise AssertionError(error) from None


def test_spec_files(tmp_path):
    def use(text):
        (tmp_path / "spec.yaml").write_bytes(text.encode())
        deploy_on_paper(load_manifest(tmp_path / "spec.yaml").spec)

    check_all(150, lambda rng: changed_text(rng, rng.choice(EXAMPLES), NAMES), use)


def test_overrides():
    def override(rng):
        if rng.random() < 0.2:
            return f"decode.template={json.dumps(mutated(rng, TEMPLATE, POD_NAMES))}"
        value = rng.choice(
            [json.dumps(pick_value(rng, NAMES))] * 3 + [rng.choice([*YAML, "\udcff"])]
        )
        text = f"{rng.choice(PATHS)}={value}"
        return spliced(rng, text, [".", "=", *YAML]) if rng.random() < 0.1 else text

    def use(overrides):
        deploy_on_paper(parse_spec({"model": {"name": "org/m"}}, overrides))

    check_all(500, lambda rng: [override(rng) for _ in range(rng.choice([1, 1, 2]))], use)


def test_trtllm_configs(tmp_path):
    keys = sorted(ALL_KEYS)
    names = sorted({part for key in keys for part in key.split(".")})

    def make(rng):
        if rng.random() < 0.5:
            return changed_text(rng, rng.choice(TRTLLM), names)
        value = pick_value(rng, names)
        for part in reversed(rng.choice(keys).split(".")):
            value = {part: value}
        return json.dumps(value)

    def use(text):
        (tmp_path / "spec.yaml").write_text(import_text(text))
        try:
            load_manifest(tmp_path / "spec.yaml")
        except ConfigError as error:
            raise AssertionError(f"it made a spec that does not load: {error}") from None

    check_all(200, make, use)


def alias_chain(template):
    links = [f"a{i}: &a{i} " + template.replace("*", f"*a{i - 1}") for i in range(1, 25)]
    return "\n".join(["a0: &a0 {k: v}", *links])


@pytest.mark.parametrize(
    "text",
    [alias_chain("[*, *, *, *]"), alias_chain("{<<: [*, *, *, *]}"), "a: " + "[" * 100_000],
    ids=["aliases", "merges", "depth"],
)
def test_yaml_past_a_limit_is_refused_after_a_bounded_number_of_values(text, tmp_path, monkeypatch):
    count, seen = documents._Loader._count, []
    monkeypatch.setattr(documents._Loader, "_count", lambda *args: seen.append(1) or count(*args))
    (tmp_path / "spec.yaml").write_text(text)
    for read in (
        lambda: load_manifest(tmp_path / "spec.yaml"),
        lambda: parse_spec({}, [f"router.template={text}"]),
        lambda: import_text(text),
    ):
        seen.clear()
        with pytest.raises(ConfigError, match=r"with aliases expanded|nested over"):
            read()
        assert 0 < len(seen) <= documents.MAX_VALUES + 1
