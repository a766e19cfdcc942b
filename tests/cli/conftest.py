import json

import pytest
from click.testing import CliRunner

from disagg_cli.main import main
from tests.support.models import tiny_model


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    # The name has all that a shell, JSON or terminal markup could misread.
    folder = tmp_path_factory.mktemp("cli") / "it's a [bold]$model"
    return tiny_model(folder, small_vocabulary=True)


@pytest.fixture
def disagg():
    """Runs a command in this process, for those that start no other."""

    def run(*arguments, stdin=None):
        return CliRunner().invoke(main, list(map(str, arguments)), stdin, catch_exceptions=False)

    return run


@pytest.fixture
def spec_file(tmp_path):
    def write(model, name="chat", **fields):
        path = tmp_path / "chat.json"
        document = {
            "apiVersion": "serving.disagg.dev/v1alpha1",
            "kind": "DisaggDeployment",
            "metadata": {"name": name},
            "spec": {"model": {"name": str(model)}, **fields},
        }
        path.write_text(json.dumps(document))
        return path

    return write
