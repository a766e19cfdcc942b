"""The manual's helm commands, as far as they go without a cluster."""

import subprocess

import yaml

from e2e.harness.tools import REPO, installed_tools
from tests.release.commands import CHART, calls_among

ONLY_WITH_A_CLUSTER = ("--create-namespace", "--reuse-values")


def test_the_chart_renders_with_each_command_s_values(tmp_path):
    calls = [call for _, call in calls_among(CHART, tmp_path)]
    assert {call[1] for call in calls} == {"install", "upgrade"}
    for _, _, name, chart, *flags in calls:
        flags = [flag for flag in flags if flag not in ONLY_WITH_A_CLUSTER]
        command = [installed_tools() / "helm", "template", name, chart, *flags]
        objects = yaml.safe_load_all(subprocess.check_output(command, cwd=REPO))
        assert "Deployment" in {each["kind"] for each in objects if each}
