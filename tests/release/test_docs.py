"""The manual's commands, snippets and links agree with the product.

Those that need no server are run here. commands.py says what becomes of the others.
"""

import ast
import importlib.util
import itertools
import json
import re
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlsplit

import click
import pytest
import yaml
from click.testing import CliRunner

from disagg_api.errors import ConfigError
from disagg_api.model_files import fetch
from disagg_api.spec import KIND, Spec, merged
from disagg_api.spec_file import load_manifest, parse_spec
from disagg_cli.commands import serve
from disagg_cli.launcher import supervisor
from disagg_cli.main import main
from e2e.harness.tools import REPO
from tests.release import interfaces
from tests.release.commands import CHART, NOT_RUN, OFFLINE, REQUESTS, calls_among, is_among
from tests.release.manual import (
    FILES,
    NOTED,
    PAGES,
    anchors_of,
    blocks_in,
    calls_of,
    links_of,
    name_of,
    tokens_of,
    transcript_of,
)
from tests.support.models import REAL_MODEL, real_model

SMALLEST_SPEC = {"model": {"name": "some/model"}}
TARGETS = set(re.findall(r"^([a-z0-9-]+):", (REPO / "Makefile").read_text(), re.MULTILINE))
each_page = pytest.mark.parametrize("page", PAGES, ids=name_of)


def values_of(words, *flags):
    split = [part for w in words for part in (w.split("=", 1) if w.startswith("--") else [w])]
    return [value for flag, value in itertools.pairwise(split) if flag in flags]


def check_disagg(words):
    """Parses the line with the real command, and applies its --set to a spec."""
    command, context = main, None
    while isinstance(command, click.Group):
        context = command.make_context(command.name, list(words), context)
        # Parsing took the command's name, after any default that the group put there.
        words = [*context._protected_args, *context.args]
        _, command, words = command.resolve_command(context, words)
    overrides = command.make_context(command.name, words, context).params.get("overrides", ())
    parse_spec(SMALLEST_SPEC, overrides)


def check_make(words):
    assert {word for word in words if "=" not in word} <= TARGETS


def check_curl(words):
    (address,) = (word for word in words if "localhost:" in word)
    bodies = [json.loads(body) for body in values_of(words, "-d")]
    path = urlsplit("//" + address.removeprefix("http://")).path
    assert f"router {'POST' if bodies else 'GET'} {path}" in interfaces.recorded("routes")


def check_kubectl(words):
    for file in values_of(words, "-f"):
        assert "://" in file or file.startswith("dist/") or (REPO / file).exists()
    known = {each.lower() for line in interfaces.recorded("crd") for each in re.split(r"\W", line)}
    for kind in (word.partition("/")[0] for word in words if re.match("disagg[a-z]", word)):
        assert kind in known


def check_helm(words):
    if words[0] == "uninstall":
        return
    defaults = yaml.safe_load((REPO / words[2] / "values.yaml").read_text())
    for setting in (each for group in values_of(words, "--set") for each in group.split(",")):
        values = defaults
        for key in setting.partition("=")[0].split("."):
            assert key in values
            values = values[key]


def check_docker(words):
    for file in values_of(words, "-f"):
        text = (REPO / file).read_text()
        for target in values_of(words, "--target"):
            assert f" AS {target}\n" in text
        for argument in values_of(words, "--build-arg"):
            assert f"ARG {argument.partition('=')[0]}\n" in text


def check_python(words):
    for module in values_of(words, "-m"):
        assert importlib.util.find_spec(module)


def check_pytest(words):
    assert (REPO / words[0].partition("::")[0]).exists()


CHECKS = {
    "curl": check_curl,
    "disagg": check_disagg,
    "docker": check_docker,
    "helm": check_helm,
    "kubectl": check_kubectl,
    "make": check_make,
    "pytest": check_pytest,
    "python": check_python,
}


@pytest.fixture
def launched(monkeypatch):
    """`disagg serve` checks, fetches and lays out as ever, on any machine, and starts nothing."""
    layouts = []

    async def supervise(layout):
        layouts.append(layout)

    monkeypatch.setattr(supervisor, "_supervise", supervise)
    monkeypatch.setattr(serve, "cores_to_divide", lambda: [0, 1])
    return layouts


def run_offline(program, words, launched):
    if program != "disagg":
        command = [sys.executable if program == "python" else program, *words]
        assert subprocess.check_output(command, cwd=REPO)
        return
    serves = words[0] == "serve"
    result = CliRunner().invoke(main, words + ["--port=0"] * serves, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    assert launched.pop().workers if serves else result.stdout


@pytest.mark.parametrize("block", blocks_in("sh"), ids=str)
def test_a_shell_block_runs(block, tmp_path, monkeypatch, launched):
    monkeypatch.chdir(tmp_path)
    if "./my-model" in block.text:
        Path("my-model").symlink_to(real_model())
    for call in calls_of(block.text, tmp_path):
        program, *words = call
        if program in CHECKS:
            CHECKS[program](words)
        # A list of flags has no command of its own, and the check has applied each to a spec.
        if is_among(OFFLINE, call) and not block.text.startswith("--set"):
            run_offline(program, words, launched)


def test_every_command_is_run_somewhere_or_has_an_excuse(tmp_path):
    calls = [call for _, call in calls_among(NOTED, tmp_path)]
    calls += [call for block in blocks_in("console") for call, _ in transcript_of(block)]
    patterns = (*OFFLINE, *REQUESTS, *CHART, *NOT_RUN)
    assert [call for call in calls if not is_among(patterns, call)] == []
    assert [each for each in patterns if not any(is_among([each], call) for call in calls)] == []
    assert [it for _, it in NOT_RUN.values() if it and not (REPO / it).exists()] == []


@pytest.mark.parametrize(
    "line",
    [
        "disagg serve --prefills 2",
        "disagg serve --set engine.block_size=32",
        "disagg trtllm-serve $MODEL --no_such_flag",
        "disagg bench --concurrency",
        "make tests",
        "curl localhost:8000/v1/chat -d '{}'",
        "kubectl apply -f examples/none.yaml",
        "kubectl get disaggdeploy",
        "helm install disagg charts/disagg --set scope=cluster,images.router=x",
        "docker build -f Dockerfile.worker --target gpu .",
        "python -m tests.none",
        "no-such-program",
    ],
)
def test_a_wrong_command_is_noticed(line, tmp_path):
    def check():
        ((program, *words),) = calls_of(line, tmp_path)
        CHECKS[program](words)

    with pytest.raises((AssertionError, click.UsageError, ConfigError)):
        check()


@pytest.mark.parametrize("block", blocks_in("console"), ids=str)
def test_a_transcript_is_what_the_command_prints(block, tmp_path, monkeypatch):
    """But for its numbers. A command that needs a server or another model is only parsed."""

    def shape(text):
        return re.sub(r"[\d.]+", "N", text)

    fetch(REAL_MODEL, None, weights=False)
    monkeypatch.chdir(tmp_path)
    Path("chat.yaml").write_text(FILES["chat.yaml"])
    for call, output in transcript_of(block):
        program, *words = call
        if is_among(OFFLINE, call):
            assert shape(CliRunner().invoke(main, words).output) == shape(output)
        else:
            CHECKS[program](words)


@each_page
def test_the_commands_named_in_prose_exist(page):
    flags = {line.partition(":")[0] for line in interfaces.flags()}
    for code in (token.content for token in tokens_of(page) if token.type == "code_inline"):
        if match := re.match(r"make ([a-z0-9-]+)", code):
            assert match[1] in TARGETS
        if match := re.match(r"disagg (?!trtllm-serve)[a-z][a-z-]*", code):
            used = [f"{match[0]} {flag}" for flag in re.findall(r" (--?[a-z][\w-]*)", code)]
            assert {match[0], *used} - flags <= {f"{match[0]} --help"}


@pytest.mark.parametrize("block", blocks_in("yaml"), ids=str)
def test_a_yaml_snippet_is_valid(block, tmp_path):
    match yaml.safe_load(block.text):
        case {"kind": kind} if kind == KIND:
            (tmp_path / "spec.yaml").write_text(block.text)
            load_manifest(tmp_path / "spec.yaml")
        case {"apiVersion": version}:
            assert "disagg" not in version, "only another project's object may go unchecked"
        case {"scaleTargetRef": {"apiVersion": version, "kind": kind}}:
            scalable = f"{kind}/{version.removeprefix('serving.disagg.dev/')} has /scale"
            assert any(line.startswith(scalable) for line in interfaces.crd())
        case {"spec": spec}:
            parse_spec(merged(SMALLEST_SPEC, spec))
        case spec if spec.keys() <= Spec.model_fields.keys():
            parse_spec(merged(SMALLEST_SPEC, spec))
        case engine:
            parse_spec(SMALLEST_SPEC | {"engine": engine})


@pytest.mark.parametrize("block", blocks_in("json", "python"), ids=str)
def test_other_code_parses(block):
    if block.language == "json":
        json.loads(block.text)
    else:
        # Some are one entry of a dictionary.
        ast.parse(f"{{{block.text}}}" if block.text.startswith('"') else block.text)


def test_no_block_escapes_by_its_language():
    known = ("sh", "console", "yaml", "json", "toml", "python", "text", "")
    assert [block.place for block in blocks_in() if block.language not in known] == []


@each_page
def test_links_lead_somewhere(page):
    broken = []
    for link in map(urlsplit, links_of(page)):
        target = page.parent / link.path if link.path else page
        if not link.scheme and not (
            target.exists() and (not link.fragment or link.fragment in anchors_of(target))
        ):
            broken.append(link.geturl())
    assert broken == []


def test_every_page_is_linked_to():
    linked = {
        (page.parent / urlsplit(to).path).resolve() for page in PAGES for to in links_of(page)
    }
    assert [name_of(page) for page in PAGES[1:] if page not in linked] == []
