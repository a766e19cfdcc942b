"""A real `disagg worker` with no launcher and no router, as a pod runs it."""

import contextlib
import json
import os
import subprocess
import urllib.error

from disagg_api import rpc
from tests.support.deployment import DIRECT, DISAGG, TIMEOUT_S
from tests.support.polling import attempts
from tests.support.ports import reserved_port

TOKEN = "secret"


class WorkerProcess(subprocess.Popen):
    def __init__(self, folder, port, http_port, flags, env):
        self.port, self.address, self.http_port = port, f"127.0.0.1:{port}", http_port
        self._folder = folder
        command = [*DISAGG, "worker", "--role=prefill", "-fspec.json", f"--port={port}"]
        command += [f"--http-port={http_port}", "--termination-log=last-words", *flags]
        super().__init__(command, cwd=folder, env=os.environ | {rpc.TOKEN_VARIABLE: TOKEN} | env)

    @property
    def last_words(self):
        return (self._folder / "last-words").read_text()

    def probe(self, route):
        """The status, and the state with its detail."""
        try:
            response = DIRECT.open(f"http://127.0.0.1:{self.http_port}/{route}", timeout=30)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            return response.status, "{state}: {detail}".format(**json.load(response))

    def wait_until_it_says(self, words):
        for _ in attempts(TIMEOUT_S):
            with contextlib.suppress(OSError):
                if words in self.probe("readyz")[1]:
                    return
            assert self.poll() is None, self.last_words


@contextlib.contextmanager
def worker_process(folder, spec, port=None, flags=(), env=None):
    """It runs in `folder`."""
    folder.mkdir(exist_ok=True)
    kind = {"apiVersion": "serving.disagg.dev/v1alpha1", "kind": "DisaggDeployment"}
    manifest = kind | {"metadata": {"name": "test"}, "spec": spec}
    (folder / "spec.json").write_text(json.dumps(manifest))
    port = port or reserved_port()
    with WorkerProcess(folder, port, reserved_port(), flags, env or {}) as process:
        try:
            yield process
        finally:
            process.kill()
