"""Each way to install disagg gives a product that serves, outside the checkout."""

import shutil

import pytest
from packaging.requirements import Requirement

from disagg_api import __version__
from e2e.harness.tools import REPO
from e2e.release.installs import (
    Install,
    assert_answers_through_a_hand_off,
    assert_each_library_works,
)
from scripts.release import build_source_package
from tests.release.commands import send_the_requests
from tests.release.dependencies import WORKER_REQUIREMENTS, needed_for


def what_runs(server):
    (both,) = {(worker["kernels"], worker["transport"]) for worker in server.workers()}
    return both


@pytest.fixture
def wheel(dist):
    (file,) = dist.glob("*.whl")
    return file


def test_the_wheel_serves_on_the_tuned_kernels_and_the_docs_requests_work(wheel, tmp_path):
    install = Install(tmp_path, needed_for("worker"))
    install.pip_install(f"{wheel}[worker]")
    assert (install.site / f"disagg-{__version__}.dist-info/licenses/LICENSE").exists()

    def disagg(*words, stdin):
        result = install.run("disagg", *words, stdin=stdin)
        # A plot needs a package that an install does not bring.
        needs_more = "--plot" in words and "matplotlib" in result.stderr
        assert result.returncode == 0 or needs_more, result.stdout + result.stderr
        assert result.stdout.strip() or needs_more

    with install.serving() as server:
        assert_answers_through_a_hand_off(server)
        kernels, transport = what_runs(server)
        assert (kernels[:4], transport) == ("cpu-", "ucx")
        send_the_requests(server.url, disagg, tmp_path)


def lower_bounds():
    for each in map(Requirement, WORKER_REQUIREMENTS):
        (least,) = (bound.version for bound in each.specifier if bound.operator in (">=", "~="))
        yield f"{each.name}=={least}"


@pytest.mark.parametrize("age", ["newest", pytest.param("oldest", marks=pytest.mark.long)])
def test_the_last_commit_installs_from_a_git_url_and_serves_split(tmp_path, age):
    """Into an empty environment and with no constraints, so pip picks as it does for a user."""
    install = Install(tmp_path, {})
    try:
        pins = lower_bounds() if age == "oldest" else ()
        install.pip_install(f"disagg[worker] @ git+file://localhost{REPO}", *pins)
        print(*sorted(path.stem for path in install.site.glob("*.dist-info")))

        with install.serving() as server:
            assert_answers_through_a_hand_off(server)
            assert_each_library_works(server)
            kernels, transport = what_runs(server)
            assert (kernels[:4], transport) == ("cpu-", "ucx")
        assert install.run("python", "-c", "import disagg_operator.main").returncode == 0
    finally:
        shutil.rmtree(install.bin.parent)  # With torch's CUDA build it has several gigabytes.


def test_without_a_compiler_or_ucx_it_serves_and_says_what_it_uses(tmp_path):
    packages = needed_for("worker", without=("ucxx-cu13", "libucx-cu13"))
    install = Install(tmp_path, packages, PATH=str(tmp_path / "venv/bin"), CXX="")
    assert not shutil.which("c++", path=install.environment["PATH"])
    install.pip_install(str(build_source_package(tmp_path)))

    with install.serving() as server:
        assert_answers_through_a_hand_off(server)
        assert what_runs(server) == ("reference", "tcp")
        assert "Using the much slower reference kernels" in server.log
        assert "Using the tcp transport: UCX is not installed" in server.log

    refusal = install.run(
        "disagg", "serve", "--port=0", "--prefill=0", "--set=engine.transport=ucx"
    )
    assert refusal.returncode == 2
    assert "install ucxx-cu13, or set engine.transport to tcp" in refusal.stderr


def test_the_control_install_has_no_torch(wheel, tmp_path):
    install = Install(tmp_path, needed_for(), PIP_NO_INDEX="1")
    install.pip_install(str(wheel))

    assert "No module named 'torch'" in install.run("python", "-c", "import torch").stderr
    servers = "import disagg_operator.main, disagg_router.main, disagg_router.pod_discovery"
    assert install.run("python", "-c", f"{servers}; print('ok')").stdout == "ok\n"
    example = str(REPO / "examples/cpu.yaml")
    assert "kind: LeaderWorkerSet" in install.run("disagg", "render", "-f", example).stdout
    assert "chat is valid" in install.run("disagg", "check", "-f", example).stdout
    refusal = install.run("disagg", "serve", "--port=0")
    assert (refusal.returncode, "workers need torch" in refusal.stderr) == (2, True)
