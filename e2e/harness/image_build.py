"""Runs a Dockerfile's own instructions without a daemon.

This machine's system and Python stand in for every base image, read-only. A stage owns only the
paths in OWNED, which is all that our Dockerfiles write to.
"""

import fnmatch
import json
import os
import shlex
import shutil
import string
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

from dockerfile_parse import DockerfileParser

from e2e.harness.tools import REPO

OWNED = ("/app", "/etc/passwd")
_BASE = ("/bin", "/etc", "/lib", "/lib64", "/opt", "/sys", "/usr", sys.base_prefix)
# How this machine reaches its package indexes.
_INSTALLER_VARIABLES = ("PIP_", "SSL_CERT_", "REQUESTS_CA_", "CONDA_", "HTTPS_PROXY", "https_proxy")


@dataclass
class Stage:
    bwrap: Path
    root: Path
    environment: dict[str, str]
    user: str = "0"
    entrypoint: list[str] = field(default_factory=list)

    def command(self, *words: str, mounts: tuple[Path, ...] = ()) -> list[str]:
        """A command line that runs `words` in the stage, as its user. `mounts` are read-only."""
        options = ["--unshare-user", "--uid", self.user.partition(":")[0], "--unshare-pid"]
        options += ["--die-with-parent", "--proc", "/proc", "--dev", "/dev", "--dir", "/tmp"]
        for path in (*_BASE, *map(str, mounts)):
            options += ["--ro-bind-try", path, path]
        for path in OWNED:
            options += ["--bind" if self.user == "0" else "--ro-bind", f"{self.root}{path}", path]
        options += ["--chdir", "/", "--clearenv"]
        for name, value in self.environment.items():
            options += ["--setenv", name, value]
        return [str(self.bwrap), *options, "--", *words]


class Builder:
    def __init__(self, dockerfile: Path, folder: Path, bwrap: Path, **arguments: str) -> None:
        self._folder = folder
        self._bwrap = bwrap
        self._arguments = arguments
        self._built: dict[str, Stage] = {}
        self._stages: dict[str, list[tuple[str, str]]] = {}
        with dockerfile.open() as file:
            for line in DockerfileParser(fileobj=file).structure:
                if line["instruction"] == "FROM":
                    steps = self._stages[line["value"].split()[-1]] = []
                if line["instruction"] != "COMMENT":
                    steps.append((line["instruction"], line["value"]))

    def build(self, target: str) -> Stage:
        if target not in self._built:
            (_, origin), *steps = self._stages[target]
            stage = self._start(origin.split()[0], self._folder / target)
            arguments = {k: v for k, v in os.environ.items() if k.startswith(_INSTALLER_VARIABLES)}
            arguments["PIP_COMPILE"] = "false"  # slow, and most modules are never imported
            for instruction, value in steps:
                self._perform(stage, arguments, instruction, value)
            self._built[target] = stage
        return self._built[target]

    def _start(self, image: str, root: Path) -> Stage:
        if image in self._stages:
            parent = self.build(image)
            _copy(parent.root, root)
            return Stage(
                self._bwrap, root, dict(parent.environment), parent.user, parent.entrypoint
            )
        (root / "app").mkdir(parents=True)
        (root / "etc").mkdir()
        (root / "etc/passwd").write_text("root:x:0:0::/tmp:/bin/sh\n")
        path = f"{sys.base_prefix}/bin:/usr/local/bin:/usr/bin:/bin"
        return Stage(self._bwrap, root, {"PATH": path, "HOME": "/tmp"})

    def _perform(self, stage: Stage, arguments: dict[str, str], name: str, value: str) -> None:
        match name:
            case "ARG":
                argument, _, default = value.partition("=")
                if chosen := self._arguments.get(argument, default):
                    arguments[argument] = chosen
            case "ENV":
                for assignment in shlex.split(value):
                    variable, _, text = assignment.partition("=")
                    stage.environment[variable] = string.Template(text).substitute(
                        stage.environment
                    )
            case "RUN":
                step = Stage(self._bwrap, stage.root, arguments | stage.environment, stage.user)
                subprocess.run(step.command("sh", "-c", value), check=True)
            case "COPY":
                self._copy_into(stage, *value.split())
            case "USER":
                stage.user = value
            case "ENTRYPOINT":
                stage.entrypoint = json.loads(value)
            case _:
                raise NotImplementedError(name)

    def _copy_into(self, stage: Stage, *words: str) -> None:
        match words:
            case (".", target):
                _copy_context(Path(f"{stage.root}{target}"))
            case (origin, source, target) if origin.startswith("--from="):
                other = self.build(origin.removeprefix("--from="))
                _copy(Path(f"{other.root}{source}"), Path(f"{stage.root}{target}"), link=True)
            case (*files, target):
                for file in files:
                    shutil.copy(REPO / file, f"{stage.root}{target}")


def _copy(source: Path, target: Path, link: bool = False) -> None:
    shutil.copytree(source, target, symlinks=True, copy_function=os.link if link else shutil.copy2)


def _copy_context(target: Path) -> None:
    """.dockerignore is `*`, then the top-level names to keep, then names to drop at any depth."""
    lines = (REPO / ".dockerignore").read_text().splitlines()
    kept = [line.removeprefix("!") for line in lines if line.startswith("!")]
    dropped = [line.removeprefix("**/") for line in lines if line.startswith("**/")]

    def ignored(folder: str, names: list[str]) -> list[str]:
        if Path(folder) == REPO:
            return [name for name in names if name not in kept]
        return [name for pattern in dropped for name in fnmatch.filter(names, pattern)]

    shutil.copytree(REPO, target, ignore=ignored)
