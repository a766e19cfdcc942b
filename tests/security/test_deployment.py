"""Everything on: in a real `disagg serve`, and as the operator renders it."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import openai
import pytest

from disagg_api.spec_file import parse_spec
from disagg_operator.resources.children import render
from disagg_operator.settings import Settings
from tests.support.certificates import issue, trusting
from tests.support.deployment import DISAGG, deploy
from tests.support.simulated_cluster import OWNER

SECRETS = {
    "apiKeys": {"secret": "keys", "path": "./keys"},
    "tls": {"secret": "front"},
    "mutualTls": {"secret": "peers", "peerName": "chat"},
}


def run(command, **env):
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    env = os.environ | {"PATH": path, "no_proxy": "*"} | env
    done = subprocess.run(command, env=env, input="Hi", capture_output=True, text=True, check=False)
    return done.returncode, done.stdout + done.stderr


def test_a_split_deployment_of_several_ranks_serves_with_everything_on(model, tmp_path, authority):
    (tmp_path / "keys").write_text("sk-secret")
    settings = {
        "security": {
            "apiKeys": {"secret": "unused-here", "path": str(tmp_path / "keys")},
            "tls": issue(tmp_path / "the front", authority, "localhost"),
            "mutualTls": issue(tmp_path / "peers", authority),
        },
        "engine.device": "cpu",
        "prefill.parallel.tensor": 2,
        "router": {"fallback": "never", "chatTemplate": "{{ messages[0].content }}"},
    }
    key, trust = {"DISAGG_API_KEY": "sk-secret"}, {"SSL_CERT_FILE": f"{tmp_path}/peers/ca.crt"}
    with deploy(model, settings=settings, wait=False) as deployment:
        printed = r"Ready at (https://localhost:\d+)\n.*\n\n  (curl .*)\n  (.*)\n"
        url, curl, chat = deployment.wait_for(lambda: re.search(printed, deployment.log)).groups()
        http = openai.DefaultHttpxClient(verify=trusting(authority), trust_env=False)
        with openai.OpenAI(base_url=f"{url}/v1", api_key="sk-secret", http_client=http) as api:
            extra = {"return_stats": True}
            answer = api.completions.create(model=str(model), prompt="x" * 40, extra_body=extra)
            assert answer.stats["transfer_bytes"]
            with pytest.raises(openai.AuthenticationError):
                api.with_options(api_key="sk-other").models.list()

        assert '"text_completion"' in run(["sh", "-c", curl], **key)[1]
        assert run(["sh", "-c", f"{chat} --max-tokens=2"], **key)[0] == 0
        bench = ["bench", "--url", url, "--requests=2", "--input-tokens=8", "--output-tokens=2"]
        code, output = run([*DISAGG, *bench], **key, **trust)
        assert code == 0, output
        status = [*DISAGG, "status", "--url", url]
        assert run(status, **key, **trust)[1].count("ready") == 3
        assert "set SSL_CERT_FILE" in run(status, **key)[1]
        assert "set DISAGG_API_KEY" in run(status, **trust)[1]
        assert "sk-secret" not in deployment.log


def rendered(**security):
    return render(OWNER, parse_spec({"model": {"name": "org/m"}, "security": security}), Settings())


def mounted_for(pod, config):
    """The Secret at each path that the pod's spec names."""
    (container,) = pod["containers"]
    secrets = {v["name"]: v["secret"]["secretName"] for v in pod["volumes"] if "secret" in v}
    at = {mount["mountPath"]: secrets.get(mount["name"]) for mount in container["volumeMounts"]}
    security = parse_spec(json.loads(config["data"]["spec.json"])["spec"]).security
    found = {field: at[source["path"]] for field, source in security.as_written().items()}
    assert sorted(found.values()) == sorted(secrets.values())
    return found


def test_each_pod_gets_the_secrets_that_it_needs_and_no_other():
    children = rendered(**SECRETS)
    router = children.router["spec"]["template"]["spec"]
    everything = {"apiKeys": "keys", "tls": "front", "mutualTls": "peers"}
    assert mounted_for(router, children.router_config) == everything
    for group in children.worker_sets.values():
        pod = group["spec"]["leaderWorkerTemplate"]["workerTemplate"]["spec"]
        assert mounted_for(pod, children.worker_config) == {"mutualTls": "peers"}


def test_with_tls_the_service_has_only_https_and_probes_stay_plain():
    children = rendered(**SECRETS)
    (router,) = children.router["spec"]["template"]["spec"]["containers"]
    (service,) = (each for each in children.shared if each["kind"] == "Service")
    assert {p["name"]: p["containerPort"] for p in router["ports"]} == {"http": 8000, "https": 8443}
    assert "--port 8443 --http-port 8000" in " ".join(router["args"])
    assert [(p["port"], p["targetPort"]) for p in service["spec"]["ports"]] == [(8443, "https")]
    assert {
        router[f"{k}Probe"]["httpGet"]["port"] for k in ("startup", "liveness", "readiness")
    } == {"http"}


def test_only_mutual_tls_replaces_workers_and_old_routers_keep_to_old_ones():
    plain, front = rendered(), rendered(apiKeys=SECRETS["apiKeys"], tls=SECRETS["tls"])
    assert (front.revision, front.model) == (plain.revision, plain.model)
    assert front.router_revision != plain.router_revision
    assert rendered(**SECRETS).model != plain.model
