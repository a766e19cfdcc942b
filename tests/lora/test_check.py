"""`disagg check` refuses what a worker would, before any request."""

import json
import subprocess
import sys

import pytest
from click.testing import CliRunner

from disagg_cli.main import main
from tests.lora.saved import save_adapter
from tests.support.hub import NAME, running_hub
from tests.support.models import tiny_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def arguments(model, paths, *others):
    listed = [{"name": name, "path": str(path)} for name, path in paths.items()]
    adapters = f"--set=model.adapters={json.dumps(listed)}"
    return ["check", str(model), "--memory=8GiB", adapters, *others]


def check(*given):
    return CliRunner().invoke(main, arguments(*given), catch_exceptions=False)


def test_every_refused_adapter_is_named_with_its_cause(tmp_path):
    model = tiny_model(tmp_path / "model", "deepseek_v3", small_vocabulary=True)
    causes = {
        "embed_tokens": "the embeddings or the output head",
        "lm_head": "the embeddings or the output head",
        "kv_b_proj": "MLA's kv_b_proj",
        "down_proj": "routed experts",
    }
    paths = {m: save_adapter(model, tmp_path / m, target_modules=[m]) for m in (*causes, "o_proj")}
    result = check(model, paths)
    assert (result.exit_code, result.stdout) == (2, "")
    lines = result.stderr.splitlines()
    for index, (line, (name, cause)) in enumerate(zip(lines, causes.items(), strict=True)):
        assert f"model.adapters[{index}]: the adapter {name!r} is refused" in line
        assert cause in line


def test_a_rank_is_held_to_the_specs_limit(base, adapters):
    result = check(base, adapters, "--set=engine.lora.maxRank=8")
    assert result.exit_code == 2
    assert "'patterned' is refused: its rank is 16, and the limit is 8" in result.stderr
    assert "'plain'" not in result.stderr


def test_one_that_may_be_on_the_cluster_is_said_to_be_left_out(base, adapters, tmp_path):
    result = check(base, adapters | {"far": tmp_path / "absent"})
    assert result.exit_code == 0
    assert "4 of 5 checked" in result.stdout
    assert "not checked: 'far'" in result.stdout


def test_only_fetch_downloads_one_and_no_torch_is_needed(base, adapters, tmp_path):
    def run(*others):
        script = "import sys; sys.modules['torch'] = None; from disagg_cli.main import main; main()"
        line = [sys.executable, "-c", script, *arguments(base, {"sql": NAME}, *others)]
        env = hub.environment(tmp_path) | {"PYTHONPATH": ":".join(sys.path)}
        return subprocess.check_output(line, env=env, text=True)

    with running_hub() as hub:
        hub.push_folder("a1" * 20, adapters["plain"])
        assert "not checked: 'sql'" in run()
        assert not hub.downloads
        assert "1 of 1 checked" in run("--fetch")
    assert "1 of 1 checked" in run()
