import json
import textwrap

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from disagg_api.errors import ConfigError
from disagg_api.spec_file import Manifest, load_manifest, parse_spec
from disagg_api.text_files import MAX_FILE_BYTES
from tests.support.properties import seeded

HEAD = """\
apiVersion: serving.disagg.dev/v1alpha1
kind: DisaggDeployment
metadata: {name: chat, namespace: team}
"""
SPEC = """\
spec:
  model:
    name: org/modèle
  engine:
    maxSeqLen: 512
    kvCache: {blockSize: 32, memoryFraction: 0.5}
  prefill:
    replicas: 2
"""
FILE = HEAD + SPEC
DOCUMENT = yaml.safe_load(FILE)
OTHER = "apiVersion: v1\nkind: Namespace\nmetadata: {name: team}\n"
FROM_KUBECTL = {
    **DOCUMENT,
    "metadata": {
        **DOCUMENT["metadata"],
        "annotations": {"kubectl.kubernetes.io/last-applied-configuration": json.dumps(DOCUMENT)},
        "creationTimestamp": "2025-01-31T10:00:00Z",
        "generation": 3,
        "resourceVersion": "812",
        "uid": "5e1f",
    },
    "status": {"conditions": [{"type": "Ready", "status": "True"}]},
}
MINIMAL = {"model": {"name": "m"}}


@pytest.fixture
def load(tmp_path):
    def load(content, *overrides):
        path = tmp_path / "chat.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_manifest(path, overrides)

    return load


def refusal(function, *arguments):
    with pytest.raises(ConfigError) as caught:
        function(*arguments)
    return str(caught.value)


SAVED_FORMS = {
    "plain": FILE,
    "UTF-8 mark": FILE.encode("utf-8-sig"),
    "UTF-16": FILE.encode("utf-16"),
    "UTF-16 big-endian": f"\ufeff{FILE}".encode("utf-16-be"),
    "UTF-16 without a mark": FILE.encode("utf-16-le"),
    "UTF-32": FILE.encode("utf-32"),
    "CRLF": FILE.replace("\n", "\r\n"),
    "CR": FILE.replace("\n", "\r"),
    "indented as a whole": "# pasted\n" + textwrap.indent(f"---\n{FILE}---\n{OTHER}", "    "),
    "indented as a whole by a tab": textwrap.indent(FILE, "\t"),
    "document markers": f"---\n{FILE}...\n---\n",
    "among other objects": f"{OTHER}---\n{FILE}---\n{OTHER}",
    "tabs that do not indent": FILE.replace(": 512", ":\t512\t# tokens") + "\t\n\t# end\n",
    "JSON": json.dumps(DOCUMENT, separators=(",", ":")),
    "JSON with tabs": json.dumps(DOCUMENT, indent="\t"),
    "kubectl get NAME": yaml.safe_dump(FROM_KUBECTL),
    "kubectl get": yaml.safe_dump({"apiVersion": "v1", "kind": "List", "items": [FROM_KUBECTL]}),
    "empty sections": FILE + "    template:\n  decode:\n  router: {}\n  autoscaling:\n",
    "quoted numbers": FILE.replace("512", '"512"').replace("32", "'32'").replace("0.5", '"0.5"'),
    "merge key": FILE.replace("replicas: 2", "<<: {replicas: 5}\n    replicas: 2"),
}


@pytest.mark.parametrize("form", SAVED_FORMS)
def test_a_file_means_the_same_however_it_was_saved(load, form):
    manifest = load(SAVED_FORMS[form])
    assert (manifest.name, manifest.namespace) == ("chat", "team")
    assert manifest.spec.model.name == "org/modèle"
    assert manifest.spec.engine.kv_cache.block_size == 32
    assert manifest.spec.model_dump() == parse_spec(DOCUMENT["spec"]).model_dump()


def test_a_manifest_survives_being_written_for_a_child(load):
    spec = parse_spec(
        {
            "model": {"name": "a: b # c", "servedName": "🙂 \u2028\x7f"},
            "engine": {"maxBatchSize": 3, "kvCache": {"memoryFraction": 1e-05}},
            "decode": {"engine": {"threads": 2}},
        }
    )
    loaded = load(Manifest("chat", None, spec).as_json())
    assert loaded == Manifest("chat", None, spec)
    assert loaded.spec.engine_for("decode").max_batch_size == 3


def test_dates_times_and_numeric_keys_stay_text(load):
    spec = load(FILE + "    template: {day: 2025-01-31, time: 1:30, 80: http}\n").spec
    assert spec.prefill.template == {"day": "2025-01-31", "time": "1:30", "80": "http"}


ALIAS_BOMB = "a0: &a0 [x, x]\n" + "".join(
    f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 12)
)
BROKEN_FILES = {
    "duplicate key": (FILE + "    replicas: 3\n", 'line 12: "replicas" is already on line 11'),
    "duplicate JSON key": ('{"kind": 1,\n"kind": 2}', 'line 2: "kind" is already on line 1'),
    "tab": (FILE + "\tdecode: {}\n", "line 12: a tab indents this line; use spaces"),
    "no-break space": (FILE.replace(": 512", ":\xa0512"), "line 8: this line has a no-break"),
    "no-break indent": (FILE.replace("  model", "\xa0\xa0model"), "line 5: this line has a no-br"),
    "Markdown": (f"```yaml\n{FILE}```\n", "line 1: this is Markdown"),
    "oversized": (FILE + "#" * MAX_FILE_BYTES, "over 1 MiB"),
    "deep nesting": ("[" * 100_000, "line 1: values are nested over 32 deep"),
    "alias bomb": (ALIAS_BOMB, "line 5: over 20000 values"),
    "long text aliased": (f"a: &a {'x' * 20_000}\nb: [{'*a, ' * 60}]", "aliases expanded"),
    "alias cycle": ("a: &a [*a]", "line 1: this alias refers to a section that contains it"),
    "unknown alias": ("a: *b", "line 1: found undefined alias"),
    "Python tag": ("a: !!python/name:os.getcwd ''", "line 1: tags are not supported"),
    "wrong tag": ("a: !!int x", "line 1: this is not a valid int"),
    "endless number": (f"a: 0x{'f' * 5000}", "line 1: a number has over 100 digits"),
    "escape out of range": ('a: "\\UFFFFFFFF"', "line 1: a number or an escape is out of range"),
    "half a character": ('a: "\\ud800"', "line 1: this is not a valid str"),
    "many unknown fields": (FILE + "".join(f"  x{n}: 1\n" for n in range(99)), "over 10 problems"),
    "unfilled template": (HEAD + "spec: {{ values }}\n", "line 4: a key must be text"),
    "open bracket": (FILE.replace("0.5}", "0.5"), "from line 9"),
    "Latin-1": (FILE.encode("latin-1"), "line 6: this is not Unicode text; save it as UTF-8"),
    "binary": (b"a: 1\n\0", "line 2: U+0000 is not text"),
    "empty": ("", "`kind: DisaggDeployment` is missing"),
    "bare spec": ("model: {name: m}", "the smallest file is"),
    "another kind": (OTHER, 'found "Namespace", but no DisaggDeployment'),
    "two deployments": (f"{FILE}---\n{FILE}", "there are 2 DisaggDeployments"),
    "version": (FILE.replace("v1alpha1", "v2"), "write `apiVersion: serving.disagg.dev/v1alpha1`"),
    "no name": (FILE.replace("name: chat, ", ""), "metadata.name: give a name"),
    "misspelt metadata": (FILE.replace("namespace", "namepsace"), "mean metadata.namespace?"),
    "unindented section": (
        FILE + "router: {}\n",
        "router: unknown field; did you mean spec.router?",
    ),
    "no spec": (HEAD, "spec.model: is required"),
}


@pytest.mark.parametrize("fault", BROKEN_FILES)
def test_a_broken_file_is_refused_with_the_place_and_the_fix(load, fault):
    content, expected = BROKEN_FILES[fault]
    message = refusal(load, content)
    assert "chat.yaml: " in message
    assert expected in message


def test_a_path_that_is_no_file_is_named(tmp_path):
    assert "absent.yaml: No such file" in refusal(load_manifest, tmp_path / "absent.yaml")
    assert "Is a directory" in refusal(load_manifest, tmp_path)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ("prefil: {}", "spec.prefil: unknown field; did you mean spec.prefill?"),
        ("engine: {max_seq_len: 9}", "did you mean spec.engine.maxSeqLen?"),
        ("engine: {blockSize: 8}", "did you mean spec.engine.kvCache.blockSize?"),
        ("max_batch_size: 8", "did you mean spec.engine.maxBatchSize?"),
        ("decode: {maxSeqLen: 9}", "did you mean spec.decode.engine.maxSeqLen?"),
        ("replicas: 2", "spec.prefill.replicas or spec.decode.replicas or spec.router.replicas?"),
        ("rollout: {zzz: 1}", "remove it (the fields here are maxSurge, maxUnavailable)"),
        ('"a\\e[2J\\nb": 1', 'spec."a\\u001b[2J\\nb": unknown field'),
        (
            "engine: {transport: UXC}",
            'spec.engine.transport: "UXC" is not allowed; did you mean ucx?',
        ),
        ("engine: {chunking: first_come}", "did you mean firstCome?"),
        ("engine: {kvCache: {dtype: bf16}}", "did you mean bfloat16?"),
        ("engine: {kvCache: {blockSize: 17}}", "17 is not allowed; the choices are 8, 16, 32"),
        ("decode: {replicas: yes}", "spec.decode.replicas: true is not a number"),
        ("engine: {threads: true}", "spec.engine.threads: true is not a number"),
        ("engine: {kvCache: {memoryFraction: true}}", "memoryFraction: true is not a number"),
        ("engine: {kvCache: {memoryFraction: .nan}}", "spec.engine.kvCache.memoryFraction: NaN"),
        ("engine: {kvCache: {memoryFraction: 85}}", "85 is too large; write 1"),
        ("decode: {replicas: -1}", "spec.decode.replicas: -1 is too small; write 0 or more"),
        ("decode: {replicas: 1.5}", "1.5 is not a whole number"),
        ("engine: {maxSeqLen: 8k}", '"8k" is not a whole number'),
        ("decode: {replicas: }", "spec.decode.replicas: is empty"),
        ("decode: 2", "2 is not a section; write it as `decode: {replicas: ...}`"),
        ("model: m", "write it as `model: {name: ...}`"),
        (
            "model: {name: m, revision: 1234}",
            "spec.model.revision: 1234 is not text; put the value in",
        ),
        ("model: {}", "spec.model.name: is required"),
        ("engine: {stallTimeout: 60}", "spec.engine.stallTimeout: 60 has no unit"),
        ("engine: {stallTimeout: soon}", 'spec.engine.stallTimeout: "soon" is not valid; write a'),
        ("decode: {engine: {transport: tcp}}", "spec.engine.transport: the roles differ"),
        ("{a: 1, b: 2}", "2 problems:\n  spec.a: unknown field"),
    ],
)
def test_a_wrong_field_is_named_with_its_fix(fields, expected):
    assert expected in refusal(parse_spec, {**MINIMAL, **yaml.safe_load(fields)})


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        (
            "decode.engine.kvCache.blockSize=64",
            {"decode": {"engine": {"kvCache": {"blockSize": 64}}}},
        ),
        ("engine.kvCache={prefixReuse: off}", {"engine": {"kvCache": {"prefixReuse": False}}}),
        ("model.revision=0123", {"model": {"name": "m", "revision": "0123"}}),
        ("model.revision=1e10", {"model": {"name": "m", "revision": "1e10"}}),
        ("model.revision=null", {"model": {"name": "m", "revision": None}}),
        ("model.revision='null'", {"model": {"name": "m", "revision": "null"}}),
        ("model.name=/a=b: c #d", {"model": {"name": "/a=b: c #d"}}),
        ("router.template.spec.priority=5", {"router": {"template": {"spec": {"priority": 5}}}}),
    ],
)
def test_an_override_is_yaml_but_a_text_field_keeps_its_text(override, expected):
    assert parse_spec(MINIMAL, [override]).as_written() == {**MINIMAL, **expected}


def test_overrides_apply_in_order_and_only_to_their_own_path(load):
    shared = FILE.replace("prefill:", "prefill: &role") + "  decode: *role\n"
    spec = load(shared, "decode.replicas=7", "decode.replicas=3").spec
    assert (spec.prefill.replicas, spec.decode.replicas) == (2, 3)


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("engine.threads", "write PATH=VALUE"),
        ("engine.threads=", "write PATH=VALUE"),
        ("engine..threads=1", "write PATH=VALUE"),
        ("spec.engine.threads=1", "leave out `spec.`"),
        ("engine.thread=1", "did you mean spec.engine.threads?"),
        ("engine.threads=[1", '--set "engine.threads=[1": line 1'),
        ("engine.threads=#1", "VALUE must be one YAML value"),
        ("model.name.first=x", "spec.model.name: is not a section"),
    ],
)
def test_a_wrong_override_is_named_with_its_fix(override, expected):
    assert expected in refusal(parse_spec, MINIMAL, [override])


FRAGMENTS = [
    *"\n\t :-[]{}'\"#?|>%,\\=é",
    *("&a ", "*a", "<<: ", "!!str ", "!!map ", "!!seq ", "!!float ", "!!bool ", "---\n", "null"),
    *('"\\ud800"', '"\\UFFFFFFFF"', "0x", "0x" + "f" * 4000, "1e999", "0b_", "\u2028\t", "\x85"),
]


@seeded(400)
@given(st.lists(st.tuples(st.integers(0, len(FILE)), st.sampled_from(FRAGMENTS)), max_size=3))
def test_no_damage_to_a_file_ends_in_anything_but_a_manifest_or_a_message(tmp_path_factory, edits):
    text = FILE
    for position, fragment in edits:
        text = text[:position] + fragment + text[position:]
    path = tmp_path_factory.getbasetemp() / "damaged.yaml"
    path.write_bytes(text.encode())
    try:
        outcome = load_manifest(path).as_json()
    except ConfigError as error:
        outcome = str(error)
    assert outcome.startswith(('{"apiVersion"', f"{path}: "))
