"""The Dockerfiles: linted, and their own steps run without a daemon."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from e2e.harness.image_build import Builder
from e2e.harness.node.sandbox import IMAGE_ENTRYPOINT, IMAGE_ENVIRONMENT, IMAGE_USER
from e2e.harness.tools import REPO, installed_tools
from tests.support.deployment import Deployment
from tests.support.models import tiny_model

CONTROL, WORKER = REPO / "Dockerfile.control", REPO / "Dockerfile.worker"

# A build installs torch and compiles the kernels, on a machine that other tests keep busy.
pytestmark = pytest.mark.timeout(1800)


@pytest.fixture
def build(tmp_path):
    bwrap, index = installed_tools() / "bwrap", os.environ.get("TORCH_INDEX_URL", "")
    yield lambda file, target: Builder(file, tmp_path, bwrap, TORCH_INDEX_URL=index).build(target)
    shutil.rmtree(tmp_path)  # more than a gigabyte


def run(stage, *words):
    return subprocess.run(stage.command(*words), capture_output=True, text=True)


def assert_is_what_the_test_node_assumes(stage):
    assert stage.entrypoint == IMAGE_ENTRYPOINT
    assert stage.environment.items() >= IMAGE_ENVIRONMENT.items()
    assert stage.user == f"{IMAGE_USER}:{IMAGE_USER}"
    assert run(stage, "id", "-un").stdout == "disagg\n"


@pytest.mark.parametrize("dockerfile", [CONTROL, WORKER], ids=lambda path: path.name)
def test_hadolint_finds_nothing(dockerfile):
    hadolint = Path(sys.executable).with_name("hadolint")
    subprocess.run([hadolint, "--failure-threshold=style", dockerfile], check=True)


@pytest.mark.long
def test_the_control_image_has_operator_and_router_and_no_torch(build):
    image = build(CONTROL, "control")

    assert_is_what_the_test_node_assumes(image)
    for command in ("operator", "router"):
        assert f"disagg {command}" in run(image, *image.entrypoint, command, "--help").stdout
    imports = "import disagg_operator.main, disagg_router.main, disagg_router.pod_discovery"
    assert run(image, "python", "-c", f"{imports}; print('ok')").stdout == "ok\n"
    assert "No module named 'torch'" in run(image, "python", "-c", "import torch").stderr
    assert not list(image.root.glob("app/venv/lib/*/site-packages/disagg_*/**/*.so"))


@pytest.mark.long
def test_the_cpu_image_hands_off_over_ucx_with_the_native_kernels(build, tmp_path):
    image = build(WORKER, "cpu")
    model = tiny_model(tmp_path / "model", small_vocabulary=True)
    command = image.command(*image.entrypoint, "serve", str(model), "--port=0", mounts=(model,))
    request = {"model": str(model), "prompt": "A prompt of several blocks. " * 3, "max_tokens": 4}

    with (tmp_path / "log").open("ab") as log:
        server = Deployment(subprocess.Popen(command, stdout=log, stderr=log), Path(log.name))
    try:
        server.wait_until_ready()
        server.open_completion(request).close()
        server.wait_for(lambda: server.workers("decode")[0]["handoffs"] == 1)
        workers = server.workers()
    finally:
        server.process.kill()
        server.process.wait()
        print(server.log)

    assert [(w["kernels"][:3], w["transport"]) for w in workers] == [("cpu", "ucx")] * 2
    assert_is_what_the_test_node_assumes(image)
