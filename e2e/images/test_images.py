"""The Dockerfiles: linted, and their own steps run without a daemon."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import libucx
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


@pytest.mark.long
def test_the_cuda_images_ucx_passes_the_transport_tests_and_lends_nccl_its_rdma_core(
    build, tmp_path
):
    stage = build(WORKER, "ucx")
    lines = WORKER.read_text()
    (path,) = re.findall(r"LD_LIBRARY_PATH=(/\S+)", lines)
    stage.environment["LD_LIBRARY_PATH"] = path
    # As NCCL opens them, with no UCX in the process.
    names = ("libibverbs.so", "libmlx5.so", "libefa.so.1")
    opens = f"import ctypes; [*map(ctypes.CDLL, {names})]; print(open('/proc/self/maps').read())"
    mapped = run(stage, "python3", "-c", opens).stdout
    assert all(f"/app/ucx/lib/{name}" in mapped for name in names)

    # As in the image, the wheel's loader finds this UCX in its own folder.
    package = tmp_path / "path/libucx"
    shutil.copytree(libucx.__path__[0], package, ignore=shutil.ignore_patterns("lib"))
    (package / "lib").symlink_to(stage.root / "app/ucx/lib")
    paths = os.pathsep.join(filter(None, [str(package.parent), os.environ.get("PYTHONPATH")]))
    here = {"env": os.environ | {"PYTHONPATH": paths}, "cwd": REPO, "text": True}
    asks = "from ucxx._lib import libucxx; print(*libucxx.get_ucx_version(), sep='.')"
    assert f"ucx={subprocess.check_output([sys.executable, '-c', asks], **here).strip()} " in lines
    tests = [sys.executable, "-m", "pytest", "-q", "tests/transport", "-k", "ucx"]
    subprocess.run([*tests, f"--basetemp={tmp_path / 'tests'}"], check=True, **here)
