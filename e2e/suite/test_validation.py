"""What the real API server says to our specs, our examples and the objects that we render."""

import pytest
import yaml

from disagg_api.spec import merged
from e2e.harness.cluster import CommandError
from e2e.harness.deployment import manifest
from e2e.harness.tools import REPO
from tests.release.test_examples import disagg
from tests.support.examples import PLATFORM_EXAMPLES, is_foreign, objects_in

EXAMPLES = sorted((REPO / "examples").glob("*.yaml"))
STRICT = ("--dry-run=server", "--validate=strict", "--warnings-as-errors")

pytestmark = pytest.mark.usefixtures("release")


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ("model: {}", r"spec\.model\.name: Required"),
        ("decode: {replica: 2}", r'unknown field "spec\.decode\.replica"'),
        ("decode: {replicas: -1}", r"spec\.decode\.replicas.*greater than or equal to 0"),
        ("engine: {transport: mpi}", r'spec\.engine\.transport.*supported values: "auto"'),
        ("engine: {stallTimeout: '60'}", r"spec\.engine\.stallTimeout.*unit"),
        ("engine: {stallTimeout: 0s}", r"spec\.engine\.stallTimeout.*positive"),
        ("prefill: {nodes: 3, parallel: {tensor: 4}}", r"prefill\.nodes.*divide.*tensor"),
        ("decode: {parallel: {tensor: 4, expert: 3}}", r"decode\.parallel\.expert.*divide"),
        ("prefill: {engine: {transport: tcp}}", r"transport.*set it once"),
        ("decode: {engine: {kvCache: {dtype: float32}}}", r"dtype.*set it once"),
        ("rollout: {maxSurge: 0}", r"rollout.*raise one"),
        ("engine: {maxSeqLen: 64, kvCache: {maxTokens: 32}}", r"maxTokens.*raise"),
    ],
)
def test_apply_refuses_a_bad_spec_with_the_field_and_the_fix(
    cluster, module_namespace, fields, words
):
    spec = {"model": {"name": "org/model"}} | yaml.safe_load(fields)
    with pytest.raises(CommandError, match=words):
        cluster.apply(module_namespace, manifest("bad", spec))


def rendered(example):
    output = disagg("render", "-f", example)
    objects = list(yaml.safe_load_all(output))
    for obj in objects:
        obj["metadata"].pop("namespace", None)
    return objects


@pytest.mark.parametrize("example", EXAMPLES + PLATFORM_EXAMPLES, ids=lambda path: path.name)
def test_an_example_and_what_it_renders_pass_strict_validation(cluster, module_namespace, example):
    # tests/public_data has the CRDs of the others.
    known = (obj for obj in objects_in(example) if not is_foreign(obj))
    cluster.apply(module_namespace, *known, flags=STRICT)
    objects = rendered(example)
    cluster.apply(module_namespace, *objects, flags=("--server-side", *STRICT))

    # The set's CRD checks only the shape of its template; the rules for pods apply to a Pod.
    sets = [obj for obj in objects if obj["kind"] == "LeaderWorkerSet"]
    assert sets
    for lws in sets:
        template = lws["spec"]["leaderWorkerTemplate"]["workerTemplate"]
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "worker"}}
        cluster.apply("default", merged(template, pod), flags=STRICT)


def test_strict_validation_reaches_into_the_template_of_a_set(cluster, module_namespace):
    lws = next(obj for obj in rendered(EXAMPLES[0]) if obj["kind"] == "LeaderWorkerSet")
    lws["spec"]["leaderWorkerTemplate"]["workerTemplate"]["spec"]["container"] = []
    with pytest.raises(CommandError, match=r"workerTemplate\.spec\.container\b"):
        cluster.apply(module_namespace, lws, flags=("--server-side", *STRICT))


def test_kubectl_explain_describes_a_field(cluster):
    assert "no progress" in cluster.kubectl("explain", "dd.spec.engine.stallTimeout")
