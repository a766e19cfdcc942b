"""Configs that TensorRT-LLM's and Dynamo's users have published."""

import pytest
from click.testing import CliRunner

from disagg_cli.main import main
from tests.support.saved_files import SAVED_AS

# Each file, and the configs of the model that it was written for, or else of a Llama.
R1, MAVERICK = "deepseek-ai--DeepSeek-R1", "llama4-maverick-fp8"
LLAMA = "llama4-scout-17b-16e"
IMPORTED = {
    "dynamo_2025_disagg_router.yaml": LLAMA,
    "dynamo_2025_r1_mtp_prefill.yaml": "nvidia--DeepSeek-V3.1-NVFP4",
    "dynamo_2026_llama4_eagle_prefill.yaml": MAVERICK,
    "google_r1_nvfp4_wrapper.yaml": "nvidia--DeepSeek-V3.1-NVFP4",
    "trtllm_cache_aware_balance.yaml": LLAMA,
    "trtllm_conditional.yaml": LLAMA,
    "trtllm_deepseek_v4_pro_latency.yaml": "deepseek-ai--DeepSeek-V4-Pro",
    "trtllm_dsv3_lite_one_mtp.yaml": R1,
    "trtllm_example_disagg.yaml": LLAMA,
}
REFUSED = {"flexkv_kv_connector.yml": "Error: kv_connector_config: it names Python code"}


def disagg(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture
def files(published):
    return published.parent / "trtllm"


def test_no_file_is_left_out(files):
    assert {path.name for path in files.glob("*.y*ml")} == {*IMPORTED, *REFUSED}


@pytest.mark.parametrize("name", IMPORTED)
def test_a_file_imports_to_a_spec_that_passes_check(files, published, tmp_path, name):
    model = published / IMPORTED[name]
    imported = disagg("import", files / name, "--model", model)
    assert imported.exit_code == 0, imported.stderr
    (tmp_path / "spec.yaml").write_text(imported.stdout)
    checked = disagg("check", "-f", tmp_path / "spec.yaml")
    assert checked.exit_code == 0, checked.stderr
    assert "of KV a token" in checked.stdout


@pytest.mark.parametrize("name", REFUSED)
def test_a_file_is_refused_for_its_one_reason(files, name):
    result = disagg("import", files / name, "--model=m")
    assert (result.exit_code, result.stdout) == (2, "")
    assert result.stderr.splitlines()[-1].startswith(REFUSED[name])


@pytest.mark.parametrize("name", [*IMPORTED, *REFUSED])
def test_a_file_means_the_same_however_it_is_saved(files, tmp_path, name):
    plain = disagg("import", files / name, "--model=m")
    for form, save in SAVED_AS.items():
        (tmp_path / name).write_bytes(save((files / name).read_text()))
        saved = disagg("import", tmp_path / name, "--model=m")
        assert (saved.exit_code, saved.output) == (plain.exit_code, plain.output), form


def test_a_deepseek_v4_recipe_imports_to_a_spec_that_passes_check(published, tmp_path):
    (recipe,) = (published.parent / "recipes").glob("*.yaml")
    imported = disagg("import", recipe, "--model", published / "deepseek-ai--DeepSeek-V4-Pro")
    assert imported.exit_code == 0, imported.stderr
    (tmp_path / "spec.yaml").write_text(imported.stdout)
    checked = disagg("check", "-f", tmp_path / "spec.yaml", "--memory", "268GiB")
    assert checked.exit_code == 0, checked.stderr
