"""Wheels are built from a copy of the package, with a stand-in for the compiler."""

import shutil
import zipfile
from pathlib import Path
from subprocess import CalledProcessError

import pytest
from hatchling.builders.wheel import WheelBuilder

ROOT = Path(__file__).parents[2]
CPU = "worker/disagg_worker/ops/cpu"
# Creates its last argument, which is the output file.
COMPILER = "sh -c 'for last; do :; done; echo new > \"$last\"'"


@pytest.fixture
def build_wheel(tmp_path, monkeypatch):
    """Gives the wheel's name, and the contents of its libraries."""
    for name in ("pyproject.toml", "README.md", "hatch_build.py", ".gitignore"):
        shutil.copy(ROOT / name, tmp_path)
    for folder in ("api", CPU):
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("*.so"))
    (tmp_path / CPU / "libdisagg_stale.so").write_text("old")

    def build(mode, compiler):
        monkeypatch.setenv("DISAGG_NATIVE", mode)
        monkeypatch.setenv("CXX", compiler)
        (wheel,) = WheelBuilder(str(tmp_path)).build(versions=["standard"])
        assert not (tmp_path / CPU / "libdisagg_stale.so").exists()
        with zipfile.ZipFile(wheel) as archive:
            return wheel, {n: archive.read(n) for n in archive.namelist() if n.endswith(".so")}

    return build


def test_with_a_compiler_the_wheel_holds_the_library_and_names_its_platform(build_wheel):
    wheel, libraries = build_wheel("auto", COMPILER)
    assert "-py3-none-linux_" in wheel
    assert libraries["disagg_worker/ops/cpu/libdisagg_portable.so"] == b"new\n"


@pytest.mark.parametrize(("mode", "compiler"), [("auto", "no-such-compiler"), ("skip", COMPILER)])
def test_otherwise_the_wheel_is_pure(build_wheel, mode, compiler):
    wheel, libraries = build_wheel(mode, compiler)
    assert wheel.endswith("-py3-none-any.whl")
    assert not libraries


@pytest.mark.parametrize(
    ("mode", "compiler", "error", "words"),
    [
        ("require", "no-such-compiler", RuntimeError, "install one or set CXX"),
        ("auto", "false", CalledProcessError, "library.cpp"),
        ("yes", COMPILER, ValueError, "auto, require or skip"),
    ],
)
def test_a_build_that_cannot_do_as_asked_fails(build_wheel, mode, compiler, error, words):
    with pytest.raises(error, match=words):
        build_wheel(mode, compiler)
