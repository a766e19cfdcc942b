"""What a spec is rendered as."""

import json
from pathlib import Path

import pytest
import yaml
from click.testing import CliRunner

from disagg_api.errors import ConfigError
from disagg_api.kubernetes import MODEL_LABEL, labels_of
from disagg_api.spec import MAX_NAME_LENGTH, Spec
from disagg_api.spec_file import load_manifest, parse_spec
from disagg_cli.main import main
from disagg_operator.controller import tokens
from disagg_operator.resources import configs
from disagg_operator.resources.children import render
from disagg_operator.resources.owner import Owner
from disagg_operator.resources.yaml_text import to_yaml
from disagg_operator.settings import Settings
from tests.support.simulated_cluster import OWNER

GPU = "nvidia.com/gpu"
EXAMPLES = sorted((Path(__file__).parents[2] / "examples").glob("*.yaml"))


def rendered(owner=OWNER, settings=None, **spec):
    return render(owner, parse_spec({"model": {"name": "org/m"}} | spec), settings or Settings())


def pod_of(children, role="decode"):
    if role == "router":
        return children.router["spec"]["template"]["spec"]
    return children.worker_sets[role]["spec"]["leaderWorkerTemplate"]["workerTemplate"]["spec"]


def worker(**fields):
    return {"template": {"spec": {"containers": [{"name": "worker", **fields}]}}}


def test_spelling_out_every_default_as_the_api_server_does_changes_nothing():
    full = Spec.model_validate({"model": {"name": "org/m"}}).model_dump(by_alias=True)
    assert rendered(**full) == rendered()


def test_a_mounted_config_holds_no_default_so_a_new_field_changes_no_hash():
    spec = parse_spec({"model": {"name": "m"}, "engine": {"kvCache": {"blockSize": 32}}})
    role = {"engine": {"kvCache": {"blockSize": 32}}}
    assert configs.worker_config(spec) == {"model": {"name": "m"}, "prefill": role, "decode": role}


def test_workers_read_back_the_engine_that_the_spec_gives_their_role(tmp_path):
    fields = {
        "engine": {"maxBatchSize": 8, "kvCache": {"blockSize": 32}},
        "decode": {"engine": {"maxBatchSize": 64}} | worker(resources={"limits": {GPU: 1}}),
    }
    path = tmp_path / "spec.json"
    path.write_text(rendered(**fields).worker_config["data"]["spec.json"])
    spec = load_manifest(path).spec
    assert [spec.engine_for(role).max_batch_size for role in ("prefill", "decode")] == [8, 64]
    assert spec.engine_for("decode").kv_cache.block_size == 32
    assert [spec.device_for(role) for role in ("prefill", "decode")] == ["cpu", "cuda"]


@pytest.mark.parametrize(
    ("change", "is_new_model"),
    [
        ({"engine": {"maxSeqLen": 100}}, False),
        ({"decode": worker(image="other")}, False),
        ({"settings": Settings(worker_image="upgraded")}, False),
        ({"engine": {"speculation": {"method": "ngram"}}}, False),
        ({"engine": {"speculation": {"method": "mtp"}}}, True),
        ({"engine": {"kvCache": {"dtype": "fp8"}}}, True),
        ({"engine": {"transport": "tcp"}}, True),
        ({"model": {"name": "org/m", "revision": "v2"}}, True),
        ({"model": {"name": "org/m", "quantization": "int8"}}, True),
    ],
)
def test_whatever_changes_a_worker_makes_a_new_revision(change, is_new_model):
    before, after = rendered(), rendered(**change)
    assert after.revision != before.revision
    assert (after.model != before.model) == is_new_model
    (selector,) = (arg for arg in pod_of(after, "router")["containers"][0]["args"] if "=" in arg)
    assert f"{MODEL_LABEL}={labels_of(after.worker_sets['decode'])[MODEL_LABEL]}" in selector


def test_a_change_to_the_adapters_replaces_the_routers_and_no_worker():
    def with_adapters(*names):
        adapters = [{"name": name, "path": f"org/{name}"} for name in names]
        return rendered(model={"name": "org/m", "adapters": adapters})

    none, *others = each = [with_adapters(), with_adapters("a"), with_adapters("a", "b")]
    for other in others:
        assert (other.worker_sets, other.worker_config) == (none.worker_sets, none.worker_config)
    assert len({children.router_revision for children in each}) == 3
    assert none.revision != rendered().revision


def test_another_drafter_is_another_model_and_another_number_of_drafts_is_not():
    def model(**fields):
        return rendered(engine={"speculation": {"method": "eagle3", "model": "a"} | fields}).model

    assert model() == model(draftTokens=5)
    assert len({model(), model(model="b"), model(revision="v2"), model(method="draft")}) == 4


def test_workers_accept_a_config_that_is_valid_only_as_prefill_is_off():
    drafting = {"engine": {"speculation": {"method": "mtp"}}}
    config = rendered(prefill={"replicas": 0}, decode=drafting).worker_config
    spec = parse_spec(json.loads(config["data"]["spec.json"])["spec"])
    assert spec.engine_for("decode").speculation.method == "mtp"
    assert rendered(prefill={"replicas": 0}).revision == rendered().revision


@pytest.mark.parametrize(
    ("role", "limits", "image"),
    [
        ({}, None, "cpu"),
        ({"engine": {"device": "cuda"}}, {GPU: "1"}, "cuda"),
        ({"parallel": {"tensor": 8}, "nodes": 2}, {GPU: "4"}, "cuda"),
        ({"parallel": {"tensor": 2, "pipeline": 3}, "nodes": 3}, {GPU: "2"}, "cuda"),
        (worker(resources={"limits": {"nvidia.com/mig-1g": 1}}), {"nvidia.com/mig-1g": 1}, "cuda"),
    ],
)
def test_a_pod_gets_the_gpus_and_the_image_for_its_share_of_the_ranks(role, limits, image):
    (container,) = pod_of(rendered(decode=role))["containers"]
    assert container["resources"].get("limits") == limits
    assert container["image"].endswith(image)


def test_a_default_request_never_exceeds_the_users_limit():
    pod = pod_of(rendered(decode=worker(resources={"limits": {"memory": "300Mi"}})))
    assert pod["containers"][0]["resources"]["requests"] == {
        "cpu": "500m",
        "ephemeral-storage": "10Gi",
    }


def test_grace_periods_outlast_the_drains():
    children = rendered(engine={"drainTimeout": "2m"}, router={"drainTimeout": "1500ms"})
    short = rendered(router={"drainTimeout": "1500ms", "maxDrainTimeout": "1s"})
    pods = [
        *(pod_of(children, role) for role in ("prefill", "decode", "router")),
        pod_of(short, "router"),
    ]
    assert [pod["terminationGracePeriodSeconds"] for pod in pods] == [3610, 3610, 3615, 17]


def test_a_worker_that_fails_its_liveness_is_not_given_the_time_of_a_drain():
    (container,) = pod_of(rendered(engine={"drainTimeout": "1h"}))["containers"]
    assert container["livenessProbe"]["terminationGracePeriodSeconds"] == 10
    assert container["livenessProbe"]["httpGet"]["path"] == "/livez"


@pytest.mark.parametrize(
    ("nodes", "theirs", "is_shared"),
    [
        (1, {}, None),
        (2, {}, True),
        (2, {"shareProcessNamespace": False}, False),
        # The API server refuses the two together.
        (2, {"hostPID": True}, None),
    ],
)
def test_a_groups_worker_is_not_its_pods_first_process(nodes, theirs, is_shared):
    role = {"nodes": nodes, "parallel": {"tensor": 2}, "template": {"spec": theirs}}
    assert pod_of(rendered(decode=role)).get("shareProcessNamespace") == is_shared


def test_only_the_router_gets_a_service_account_token():
    children = rendered()
    roles = ("prefill", "decode", "router")
    mounted = [pod_of(children, role)["automountServiceAccountToken"] for role in roles]
    assert mounted == [False, False, True]


def test_with_the_charts_router_account_no_access_is_granted():
    children = rendered(settings=Settings(router_service_account="shared"))
    assert pod_of(children, "router")["serviceAccountName"] == "shared"
    assert not {"ServiceAccount", "RoleBinding"} & {item["kind"] for item in children.in_order()}


def test_the_hub_token_and_the_cache_reach_workers_and_router():
    model = {"name": "m", "tokenSecret": {"name": "hub"}, "cache": {"claimName": "disk"}}
    for role in ("prefill", "router"):
        pod = pod_of(rendered(model=model), role)
        assert {"name": "models", "persistentVolumeClaim": {"claimName": "disk"}} in pod["volumes"]
        source = {"secretKeyRef": {"name": "hub", "key": "token"}}
        assert {"name": "HF_TOKEN", "valueFrom": source} in pod["containers"][0]["env"]


def test_a_users_text_is_only_ever_data_in_a_config():
    text = "$(POD_IP) `é`; \n"
    objects = rendered(model={"name": text, "revision": text, "servedName": text}).in_order()
    for item in objects:
        if item["kind"] == "ConfigMap":
            assert json.loads(item["data"]["spec.json"])["spec"]["model"]["name"] == text
        else:
            assert "`" not in json.dumps(item)


def test_the_longest_name_just_fits_the_last_groups_revision_label():
    children = rendered(Owner("n" * MAX_NAME_LENGTH, "team"), prefill={"replicas": 1000})
    name = children.worker_sets["prefill"]["metadata"]["name"]
    assert len(f"{name}-999-0123456789") == 63


def test_every_child_goes_with_its_deployment_and_has_no_finalizer():
    for item in rendered().in_order():
        assert OWNER.owns(item)
        assert "finalizers" not in item["metadata"]


@pytest.mark.parametrize(
    ("template", "words"),
    [
        ({"metadata": {"labels": {MODEL_LABEL: "x"}}}, f"the operator sets {MODEL_LABEL}"),
        ({"metadata": None}, "the operator sets"),
        ({"spec": {"containers": [{"name": "worker", "$patch": "delete"}]}}, "must stay"),
        ({"spec": {"containers": {"name": "worker"}}}, "containers: write a list"),
        (worker(resources={"limits": "big"})["template"], r"\[0\].resources.limits: write a map"),
        ({"spec": {"$patch": "replace", "volumes": 3}}, "volumes: write a list"),
        ({"spec": {"volumes": [{"name": "models", "emptyDir": 3}]}}, "emptyDir: write a map"),
        ({"containers": []}, "put it under `spec`"),
        ({"spec": {"$patch": "replace", "containers": 3}}, "containers: write a list"),
        ({"metadata": {"$patch": "replace", "labels": 3}}, "labels: write a map"),
    ],
)
def test_a_template_that_cannot_work_is_refused_with_its_field(template, words):
    with pytest.raises(ConfigError, match=f"spec.decode.template.*{words}"):
        rendered(decode={"template": template})


def test_a_lost_secret_comes_back_with_its_own_token_and_no_others():
    def token(owner, key):
        return tokens.with_token({}, owner, key)["data"]["token"]

    assert token(OWNER, b"key") == token(OWNER, b"key")
    assert token(OWNER, b"key") != token(OWNER, b"another key")
    assert token(OWNER, b"key") != token(Owner("chat", "team", "uid-2"), b"key")


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.name)
def test_render_prints_what_the_operator_makes_but_the_secret(path):
    result = CliRunner().invoke(main, ["render", "-f", str(path), "-n", "team"])
    manifest = load_manifest(path)
    made = render(Owner(manifest.name, "team"), manifest.spec, Settings()).in_order()
    assert list(yaml.safe_load_all(result.stdout)) == [
        item for item in made if item["kind"] != "Secret"
    ]


def test_render_refuses_a_name_that_the_cluster_would(tmp_path):
    path = tmp_path / "spec.yaml"
    path.write_text(EXAMPLES[0].read_text().replace("name: chat", "name: Chat.v2"))
    result = CliRunner().invoke(main, ["render", "-f", str(path)])
    assert result.exit_code == 2
    assert "metadata.name: use at most 32" in result.stderr


@pytest.mark.parametrize("text", ["12e4567", "0123489", "y"])
def test_text_that_kubectl_would_read_as_a_number_or_a_boolean_is_quoted(text):
    assert to_yaml([{"label": text}]) == f"label: '{text}'\n"
