import re
import shutil
import subprocess
import sys

import pytest
from huggingface_hub import constants

NOT_CHECKED = "fit in memory was not checked"


@pytest.fixture(autouse=True)
def hub_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    return tmp_path / "hub"


@pytest.mark.parametrize("name", ["owner/model", "/models/on-the-cluster", "x" * 1000])
def test_without_a_config_it_says_how_to_have_the_fit_checked(disagg, spec_file, name):
    result = disagg("check", "-f", spec_file(name), "--set", "prefill.replicas=3")
    assert (result.exit_code, result.stderr) == (0, "")
    assert "chat is valid (3 prefill, 1 decode)" in result.stdout
    assert NOT_CHECKED in result.stdout
    assert "--model-config" in result.stdout


@pytest.mark.parametrize("source", ["folder", "option", "cache"])
def test_a_config_alone_is_enough_to_check_the_fit(disagg, spec_file, model, hub_cache, source):
    repository = hub_cache / "models--owner--model"
    folder = repository / "snapshots" / ("0" * 40)
    folder.mkdir(parents=True)
    shutil.copy(model / "config.json", folder)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(folder.name)
    name, arguments = {
        "folder": (folder, []),
        "option": ("owner/other", ["--model-config", folder / "config.json"]),
        "cache": ("owner/model", []),
    }[source]
    file = spec_file(name, decode={"engine": {"kvCache": {"maxTokens": 8192, "hostTokens": 16384}}})
    result = disagg("check", "-f", file, "--memory=2GiB", *arguments)
    assert result.exit_code == 0
    # 2 layers of keys and values, for 2 heads of 16 float32 numbers: 512 bytes a token.
    assert "512 B of KV a token" in result.stdout
    assert re.search("prefill: fits in 2 GiB a worker: .*KV pool 16 MiB", result.stdout)
    assert re.search("decode: fits in 2 GiB a worker: .*KV pool 4 MiB", result.stdout)
    assert "decode: the KV pool holds 8192 tokens: 2 requests of up to 4096" in result.stdout
    assert "decode: the host tier holds 16384 tokens, in 8 MiB more of host" in result.stdout


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["--memory=100MB"], "does not fit: the worker has 95.4 MiB"),
        (["--memory=0.25Gi"], "does not fit: the worker has 256 MiB"),
        (["--set=engine.kvCache.memoryFraction=1e-9"], "give each worker's memory with --memory"),
        (["--memory=1Gi", "--set=engine.kvCache.hostTokens=2000000"], "hostTokens: 2000000 tokens"),
        (
            ["--set=engine.kvCache.hostTokens=16", "--set=engine.kvCache.prefixReuse=false"],
            "hostTokens: prefill has prefixReuse off",
        ),
        (["--set=model.image=example.com/m:1"], "model.image is mounted at /weights"),
        (["--memory=80"], "such as 80GiB"),
        (["--set=router.fallbak=never"], "did you mean spec.router.fallback?"),
        (["--model-config=absent.json"], "absent.json"),
        (["--fetch", "--set=model.name=owner/model"], "cannot download 'owner/model'"),
    ],
)
def test_what_is_wrong_exits_2_with_the_fix(disagg, spec_file, model, arguments, expected):
    result = disagg("check", "-f", spec_file(model), *arguments)
    assert (result.exit_code, result.stdout) == (2, "")
    assert expected in result.stderr


def test_a_name_that_a_cluster_would_refuse_is_refused(disagg, spec_file, model):
    result = disagg("check", "-f", spec_file(model, name="My_Chat"))
    assert result.exit_code == 2
    assert "metadata.name: " in result.stderr


def test_without_a_gpus_memory_it_still_says_what_each_holds(disagg, spec_file, model):
    result = disagg("check", "-f", spec_file(model, decode={"parallel": {"tensor": 4}}))
    assert result.exit_code == 0
    assert "parameters on 4 ranks (tensor 4); each GPU holds " in result.stdout
    # Each of 4 ranks has one of the 2 KV heads.
    assert "and 256 B of KV a token (float32)" in result.stdout
    assert f"decode: the {NOT_CHECKED}" in result.stdout
    assert "prefill: fits" in result.stdout


def test_it_sizes_a_model_without_torch(spec_file, model):
    script = "import sys; sys.modules['torch'] = None; from disagg_cli.main import main; main()"
    line = [sys.executable, "-c", script, "check", "-f", spec_file(model), "--memory=2GiB"]
    assert "decode: fits in 2 GiB" in subprocess.check_output(line, text=True)


def test_an_impossible_layout_is_refused_with_those_that_work(disagg, spec_file, model):
    result = disagg("check", "-f", spec_file(model, decode={"parallel": {"tensor": 3}}))
    assert result.exit_code == 2
    assert "decode.parallel: tensor 3 is impossible: " in result.stderr
    assert "these work: tensor 1, 2, 4" in result.stderr


def test_a_drafter_is_counted_or_said_to_be_left_out(disagg, spec_file, model):
    file = spec_file(model, engine={"speculation": {"method": "draft", "model": "owner/small"}})
    assert "this is without the drafter" in disagg("check", "-f", file).stdout
    counted = disagg("check", "-f", file, "--draft-config", model / "config.json").stdout
    assert "to draft; each worker holds " in counted
    assert "1 KiB of KV a token" in counted
    missing = disagg("check", "-f", file, "--fetch")
    assert "engine.speculation.model: cannot download 'owner/small'" in missing.stderr


@pytest.mark.parametrize("template", ["./absent.jinja", "{% if %}", "{{ bos_token }}"])
@pytest.mark.parametrize("command", ["check", "serve"])
def test_a_template_that_cannot_work_is_refused(disagg, spec_file, model, command, template):
    file = spec_file(model if command == "serve" else "a/b", router={"chatTemplate": template})
    result = disagg(command, "-f", file, *(["--port=0"] if command == "serve" else []))
    assert result.exit_code == 2
    assert "router.chatTemplate: " in result.stderr
