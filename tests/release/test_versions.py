"""One version everywhere, and every dependency locked."""

import yaml
from packaging.requirements import Requirement

from disagg_api import __version__
from e2e.harness.tools import REPO
from scripts.release import IMAGE
from tests.release.dependencies import PROJECT, WORKER_REQUIREMENTS, needed_for


def test_the_chart_has_the_packages_version_and_licence():
    chart = yaml.safe_load((REPO / "charts/disagg/Chart.yaml").read_text())
    assert (chart["version"], chart["appVersion"]) == (__version__, __version__)
    assert chart["annotations"]["artifacthub.io/license"] == PROJECT["license"]


def test_every_image_that_is_named_has_the_packages_version():
    patterns = ("Dockerfile.*", "README.md", "docs/**/*.md", "charts/disagg/values.yaml")
    named = {
        (file.name, version)
        for pattern in patterns
        for file in REPO.glob(pattern)
        for version in IMAGE.findall(file.read_text())
    }
    assert ("values.yaml", __version__) in named
    assert {(name, version) for name, version in named if version != __version__} == set()


def test_every_dependency_is_locked_at_the_version_under_test():
    lines = (REPO / "constraints.txt").read_text().splitlines()
    pins = [Requirement(line) for line in lines if not line.startswith("#")]
    locked = {pin.name: pin.specifier for pin in pins if not pin.marker or pin.marker.evaluate()}
    # `make test-flashinfer` installs that extra's pins apart from this environment.
    extras = PROJECT["optional-dependencies"].keys() - {"flashinfer"}
    loose = [
        f"{name}=={package.version}"
        for name, package in needed_for(*extras).items()
        if name not in locked or package.version not in locked[name]
    ]
    assert not loose, "installed, and not in constraints.txt; run `make lock setup`"


def test_no_dependency_may_move_to_a_release_that_has_not_been_tried():
    bounds = {
        r.name: {b.operator for b in r.specifier} for r in map(Requirement, WORKER_REQUIREMENTS)
    }
    assert {name for name, kinds in bounds.items() if kinds not in ({">=", "<"}, {"~="})} == set()
