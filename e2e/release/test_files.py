"""What `make release` builds."""

import re

import pytest
from click.testing import CliRunner

from disagg_api import __version__
from e2e.harness.waiting import TIMEOUT_S
from scripts import release


def test_a_release_is_four_files_of_one_version(dist):
    versions = {file.suffix: release.versions_in(file) for file in dist.iterdir()}
    assert versions == {suffix: {__version__} for suffix in (".whl", ".gz", ".tgz", ".yaml")}


@pytest.mark.parametrize(
    ("flags", "words"), [([], "disagg_api.__version__ is 9.9.9"), (["--tag=v1"], "the tag is v1")]
)
def test_a_second_version_stops_the_release(tmp_path, monkeypatch, flags, words):
    monkeypatch.setattr(release, "__version__", "9.9.9")
    result = CliRunner().invoke(release.main, [f"--output={tmp_path}", *flags])
    assert result.exit_code == 1
    assert words in result.stderr
    assert not list(tmp_path.iterdir())


def test_a_registry_goes_before_every_image(tmp_path):
    manifest = release.build_manifest(release.build_chart(tmp_path, "host/team")).read_text()
    assert re.findall(r"([\w/]*)disagg-(?:control|worker):", manifest) == ["host/team/"] * 4


def test_the_manifest_installs_an_operator_that_becomes_ready(cluster, tmp_path):
    manifest = release.build_manifest(release.build_chart(tmp_path, None))
    cluster.kubectl("apply", "--server-side", "--validate=strict", "-f", manifest)
    operator = ("-n", release.NAMESPACE, "deployment/disagg-operator")
    cluster.kubectl("rollout", "status", *operator, f"--timeout={TIMEOUT_S}s")
    assert cluster.list("default", "disaggdeployments,disaggscalers") == []
