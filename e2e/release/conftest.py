import pytest
from click.testing import CliRunner

from scripts import release


@pytest.fixture(scope="session")
def dist(tmp_path_factory):
    """The folder that `make release` fills."""
    folder = tmp_path_factory.mktemp("dist")
    result = CliRunner().invoke(release.main, [f"--output={folder}"], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return folder
