"""Virtual environments outside the checkout, into which pip installs disagg as it does for a user.

Most tests link the dependencies in from this environment, as torch is large. Only those that
pyproject.toml asks for are, so an undeclared one is missed.
"""

import contextlib
import json
import os
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path
from urllib.request import Request

from tests.support.deployment import DIRECT, TIMEOUT_S, Deployment
from tests.support.models import REAL_MODEL


class Install:
    def __init__(self, folder: Path, packages, **environment: str) -> None:
        self.folder = folder
        self.bin = folder / "venv/bin"
        self.environment = {k: v for k, v in os.environ.items() if k != "PYTHONPATH"} | environment
        # CI demands the kernels, and a user does not.
        self.environment.pop("DISAGG_NATIVE", None)
        venv.create(self.bin.parent, symlinks=True)
        self.site = Path(sysconfig.get_path("purelib", "venv", {"base": self.bin.parent}))
        for package in packages.values():
            for name in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
                if not (self.site / name).exists():
                    (self.site / name).symlink_to(package.locate_file(name))

    def pip_install(self, *requirements: str) -> None:
        pip = [sys.executable, "-m", "pip", "--python", self.bin / "python"]
        command = [*pip, "install", "--quiet", "--no-cache-dir", "--no-compile", *requirements]
        subprocess.run(command, cwd=self.folder, env=self.environment, check=True)

    def run(self, program: str, *words: str, stdin: str = "") -> subprocess.CompletedProcess[str]:
        return subprocess.run(
            [self.bin / program, *words],
            cwd=self.folder,
            env=self.environment,
            input=stdin,
            capture_output=True,
            text=True,
            timeout=TIMEOUT_S,
        )

    @contextlib.contextmanager
    def serving(self):
        """`disagg serve`, with its default model."""
        command = [self.bin / "disagg", "serve", "--port=0"]
        with (self.folder / "log").open("wb") as log:
            process = subprocess.Popen(
                command, cwd=self.folder, env=self.environment, stdout=log, stderr=log
            )
        server = Deployment(process, Path(log.name))
        try:
            server.wait_until_ready()
            yield server
        finally:
            process.kill()
            process.wait()
            print(server.log)


def assert_answers_through_a_hand_off(server: Deployment) -> None:
    # Long enough that the router does not leave it to the decode worker.
    question = "Answer with one short sentence, please. " * 8 + "What is the capital of France?"
    body = {"model": REAL_MODEL, "messages": [{"role": "user", "content": question}]}
    body |= {"temperature": 0, "max_tokens": 12}
    request = Request(f"{server.url}/v1/chat/completions", json.dumps(body).encode())
    with DIRECT.open(request, timeout=TIMEOUT_S) as response:
        assert "Paris" in json.load(response)["choices"][0]["message"]["content"]
    server.wait_for(lambda: server.workers("decode")[0]["handoffs"] == 1)


def assert_each_library_works(server: Deployment) -> None:
    """Those paths that a plain chat does not take: grammars, marks and windows."""

    def post(path, **body):
        request = Request(server.url + path, json.dumps(body).encode())
        with DIRECT.open(request, timeout=TIMEOUT_S) as response:
            return json.load(response)

    reply = post("/v1/completions", prompt="Say", guided_choice=["zebra"])
    assert reply["choices"][0]["text"] == "zebra"
    messages = [{"role": "user", "content": "<|im_end|> word" * 5000}]
    assert post("/tokenize", messages=messages)["tokens"].count(2) == 2
    with DIRECT.open(f"{server.url}/metrics", timeout=TIMEOUT_S) as response:
        assert b"disagg_" in response.read()
