"""A small Hugging Face hub on loopback, for the real client."""

import contextlib
import hashlib
import json
import threading
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

NAME = "owner/model"
COMMIT = "c0" * 20
SMALL = {"config.json", "tokenizer.json", "chat_template.jinja"}
SHARDS = {"model-1.safetensors", "model-2.safetensors"}
INDEX = "model.safetensors.index.json"
UNWANTED = {"consolidated.safetensors", "onnx/model.onnx", "onnx/config.json", "pytorch_model.bin"}


def digest(name, data):
    """As on the real hub, weights are in LFS, and the rest in git."""
    if name.endswith(".safetensors"):
        return hashlib.sha256(data).hexdigest()
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


def sibling(name, data):
    entry = {"rfilename": name, "size": len(data), "blobId": digest("", data)}
    lfs = {"size": len(data), "sha256": digest(name, data), "pointerSize": 134}
    return entry | ({"lfs": lfs} if name.endswith(".safetensors") else {})


class Hub(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), HubRequest)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files = {name: name.encode() for name in SMALL | UNWANTED}
        self.files |= {name: name.encode().ljust(3 << 20) for name in SHARDS}
        self.files[INDEX] = json.dumps({"weight_map": {name: name for name in SHARDS}}).encode()
        self.commit, self.history = COMMIT, {}
        self.downloads = Counter()
        self.gated = self.broken = False
        self.requests = Counter()
        # The next answers to "api" and "file" requests, as a status and its headers.
        self.errors = {"api": [], "file": []}
        self.delay_s = 0
        # While it is clear, a shard stops half-way.
        self.finishing = threading.Event()
        self.finishing.set()
        self.answering = threading.Event()
        self.answering.set()

    def push(self, commit, files):
        """Moves the main branch."""
        self.commit, self.files = commit, files
        self.history[commit] = files

    def at(self, revision):
        """The commit and its files."""
        known = revision in self.history
        return (revision, self.history[revision]) if known else (self.commit, self.files)

    def push_folder(self, commit, folder):
        self.push(commit, {file.name: file.read_bytes() for file in folder.iterdir()})

    def environment(self, cache):
        """For a process that is to use this hub."""
        return {
            "HF_ENDPOINT": self.url,
            "HF_HUB_CACHE": str(cache),
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
        }

    def handle_error(self, request, client_address):
        """Tests kill clients."""

    def stop(self):
        self.finishing.set()
        self.answering.set()
        self.shutdown()
        self.server_close()


class HubRequest(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        hub.answering.wait()
        kind = "api" if path.startswith("/api/models/") else "file"
        hub.requests[kind] += 1
        time.sleep(hub.delay_s)
        if hub.broken:
            self.reply(503)
        elif not path.startswith(("/api/models/", f"/{NAME}/")):
            self.reply(404)
        elif error := next(iter(hub.errors[kind]), None):
            del hub.errors[kind][:1]
            self.reply(error[0], headers=error[1])
        elif path.startswith(f"/{NAME}/resolve/"):
            self.send_file(*path.split("/", 5)[4:])
        elif (revision := path.removeprefix(f"/api/models/{NAME}").removeprefix("/revision/")) in (
            "",
            "v1",
            *hub.history,
        ):
            commit, files = hub.at(revision)
            siblings = [sibling(name, data) for name, data in files.items()]
            self.reply(200, json.dumps({"id": NAME, "sha": commit, "siblings": siblings}).encode())
        elif path.startswith(f"/api/models/{NAME}/revision/"):
            self.reply(404, headers={"X-Error-Code": "RevisionNotFound"})
        else:
            self.reply(401, headers={"X-Error-Code": "RepoNotFound"})

    def do_HEAD(self):
        self.do_GET()

    def send_file(self, revision, name):
        if self.server.gated:
            self.reply(401, headers={"X-Error-Code": "GatedRepo"})
            return
        commit, files = self.server.at(revision)
        data = files[name]
        if self.command == "GET":
            self.server.downloads[name] += 1
        self.reply(200, data, {"X-Repo-Commit": commit, "ETag": digest(name, data)})

    def reply(self, status, body=b"", headers=()):
        self.send_response(status)
        for name, value in (dict(headers) | {"Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[: len(body) // 2])
            if self.path.endswith(".safetensors"):
                self.server.finishing.wait()
            self.wfile.write(body[len(body) // 2 :])

    def log_message(self, *args):
        pass


@contextlib.contextmanager
def running_hub():
    server = Hub()
    threading.Thread(target=server.serve_forever, args=[0.01]).start()
    try:
        yield server
    finally:
        server.stop()
