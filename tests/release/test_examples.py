"""Each example is valid, and makes the workers that its first lines promise.

e2e/suite gives them to a real API server, and tests/public_data checks that the large ones fit.
"""

import json
import re

import pytest
import yaml
from click.testing import CliRunner

from disagg_api.spec import ROLES
from disagg_api.spec_file import load_manifest
from disagg_cli.main import main
from tests.support.examples import EXAMPLES, PLATFORM_EXAMPLES, objects_in

NAMES = [
    str(file.relative_to(EXAMPLES).with_suffix(""))
    for file in (*EXAMPLES.glob("*.yaml"), *PLATFORM_EXAMPLES)
]
EKS = "platforms/eks-efa"
GPU, RDMA = "nvidia.com/gpu", "rdma/ib"
# For prefill and for decode: workers, pods in each, and GPUs in each pod. Then the drafter.
PROMISED = {
    "cpu": ((1, 1, 0), (1, 1, 0), "none"),
    "tinyllama": ((2, 1, 0), (1, 1, 0), "none"),
    "deepseek-v3-mtp": ((1, 1, 4), (1, 1, 4), "mtp"),
    "deepseek-v4-attention-data": ((1, 1, 4), (1, 1, 4), "none"),
    "kimi-eagle3": ((1, 1, 8), (1, 2, 8), "eagle3"),
    "llama4-maverick": ((1, 1, 8), (1, 1, 8), "none"),
    "multi-node-rdma": ((1, 2, 8), (1, 2, 8), "none"),
    "tensor-parallel": ((1, 1, 4), (1, 1, 4), "none"),
    # Its GPUs come by a claim, and not by a limit.
    "platforms/dra": ((1, 1, 0), (1, 1, 0), "none"),
    "platforms/eks-efa": ((1, 2, 8), (1, 2, 8), "none"),
    "platforms/gateway-api": ((1, 1, 0), (1, 1, 0), "none"),
    "platforms/gke-rdma": ((1, 1, 8), (1, 2, 8), "none"),
    "platforms/kueue": ((1, 1, 4), (1, 2, 4), "none"),
    "platforms/model-image": ((1, 1, 1), (1, 1, 1), "none"),
    "platforms/object-store": ((1, 1, 1), (1, 1, 1), "none"),
    "platforms/openshift": ((1, 1, 0), (1, 1, 0), "none"),
}
TINYLLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "max_position_embeddings": 2048,
    "num_attention_heads": 32,
    "num_hidden_layers": 22,
    "num_key_value_heads": 4,
    "torch_dtype": "bfloat16",
    "vocab_size": 32000,
}


def disagg(*arguments):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def parse_quantity(amount):
    number, unit = re.fullmatch(r"(\d+)(\D*)", str(amount)).groups()
    return int(number) * {"": 1, "m": 0.001, "Gi": 1 << 30}[unit]


def workers_of(name):
    """For each role: workers, pods in each, and a pod's limits."""
    objects = list(yaml.safe_load_all(disagg("render", "-f", EXAMPLES / f"{name}.yaml")))
    sets = {
        each["metadata"]["labels"]["serving.disagg.dev/role"]: each["spec"]
        for each in objects
        if each["kind"] == "LeaderWorkerSet"
    }
    for role in ROLES:
        group = sets[role]["leaderWorkerTemplate"]
        (container,) = group["workerTemplate"]["spec"]["containers"]
        yield sets[role]["replicas"], group["size"], container["resources"].get("limits", {})


@pytest.mark.parametrize("name", sorted({*PROMISED, *NAMES}))
def test_an_example_makes_the_workers_that_it_promises(name):
    made = [(count, pods, int(limits.get(GPU, 0))) for count, pods, limits in workers_of(name)]
    drafter = load_manifest(EXAMPLES / f"{name}.yaml").spec.engine_for("decode").speculation
    assert (*made, drafter.method) == PROMISED[name]


@pytest.mark.parametrize("name", ["multi-node-rdma", "kimi-eagle3", "tensor-parallel"])
def test_every_pod_asks_for_an_rdma_device(name):
    assert [limits[RDMA] for _, _, limits in workers_of(name)] == ["1", "1"]


def test_on_eks_workers_get_efa_cards_and_the_image_that_has_nccls_plugin_for_them():
    assert [limits["vpc.amazonaws.com/efa"] for *_, limits in workers_of(EKS)] == ["32", "32"]
    (target,) = re.findall(r"image: \S+:(\S+)", (EXAMPLES / f"{EKS}.yaml").read_text())
    stages = (EXAMPLES.parent / "Dockerfile.worker").read_text().split("\nFROM ")
    (stage,) = (each for each in stages if each.startswith(f"cuda AS {target}\n"))
    assert re.search(r"LD_LIBRARY_PATH=\$LD_LIBRARY_PATH:\S*/ofi-nccl/lib\b", stage)
    (plugin,) = re.findall(r"NCCL_NET_PLUGIN=(\w+)", stage)
    assert f"CDLL('libnccl-net-{plugin}.so')" in stage
    assert re.findall(r"\nUSER (\S+)", stage)[-1] == "65532:65532"


def made_and_written(name):
    """The objects that the example renders, and by kind the specs in its file."""
    file = EXAMPLES / f"platforms/{name}.yaml"
    return list(yaml.safe_load_all(disagg("render", "-f", file))), {
        each["kind"]: each["spec"] for each in objects_in(file)
    }


def test_the_routes_lead_to_the_routers_service():
    for name in ("gateway-api", "openshift"):
        made, written = made_and_written(name)
        (service,) = (each for each in made if each["kind"] == "Service")
        (port,) = service["spec"]["ports"]
        if route := written.get("Route"):
            assert route["to"]["name"] == service["metadata"]["name"]
            assert route["port"]["targetPort"] == port["name"]
        else:
            (rule,) = written["HTTPRoute"]["rules"]
            assert rule["backendRefs"] == [
                {"name": service["metadata"]["name"], "port": port["port"]}
            ]


def test_kueues_quota_covers_all_that_the_workers_request():
    made, written = made_and_written("kueue")
    (group,) = written["ClusterQueue"]["resourceGroups"]
    left = {r["name"]: parse_quantity(r["nominalQuota"]) for r in group["flavors"][0]["resources"]}
    for each in (item for item in made if item["kind"] == "LeaderWorkerSet"):
        pods = each["spec"]["leaderWorkerTemplate"]
        resources = pods["workerTemplate"]["spec"]["containers"][0]["resources"]
        for resource, amount in (resources["requests"] | resources["limits"]).items():
            left[resource] -= each["spec"]["replicas"] * pods["size"] * parse_quantity(amount)
    assert min(left.values()) == left[GPU] == 0


def test_deepseek_v4_decodes_with_attention_data_parallelism():
    spec = load_manifest(EXAMPLES / "deepseek-v4-attention-data.yaml").spec
    assert spec.decode.parallel.attention_data


def test_tinyllama_fits_in_its_pods(tmp_path):
    (memory,) = {limits["memory"] for _, _, limits in workers_of("tinyllama")}
    (tmp_path / "config.json").write_text(json.dumps(TINYLLAMA))
    file = EXAMPLES / "tinyllama.yaml"
    report = disagg("check", "-f", file, "--model-config", tmp_path, "--memory", memory)
    assert "1.1B parameters" in report
    assert report.count("fits in") == 2
