"""`status` and `chat` against a scripted server, for what a healthy router never does."""

import contextlib
import json
import os
import pty
import select
import socket
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psutil
import pytest

from tests.support.deployment import DISAGG, HEEDING_SIGNALS, TIMEOUT_S
from tests.support.polling import attempts

DONE = b"data: [DONE]\n\n"


def event(text, finish_reason=None):
    choice = {"delta": {"content": text}, "finish_reason": finish_reason}
    return f"data: {json.dumps({'choices': [choice]})}\n\n".encode()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.reply(*self.server.pages.get(self.path, (404, b"<html>")))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.chats.append(body["messages"])
        status, content, *stall = self.server.answers.pop(0)
        self.reply(status, content)
        if stall:
            self.rfile.read()
            self.server.disconnected.set()

    def reply(self, status, content):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.pages = {"/v1/models": (200, b'{"data": [{"id": "m"}]}')}
        server.answers, server.chats, server.disconnected = [], [], threading.Event()
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture
def closed_url():
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{holder.getsockname()[1]}"


def test_text_from_the_server_is_never_markup_or_a_terminal_command(disagg, server):
    worker = {"address": "[::1]:9", "state": "[/red]", "detail": ":smile: \x1b[2J"}
    server.pages["/status"] = (200, json.dumps({"state": "[b]x", "workers": [worker]}).encode())
    output = disagg("status", "--url", server.url).stdout
    assert all(text in output for text in ("[b]x", "[/red]", r"[::1]:9: :smile: \x1b[2J"))
    assert "\x1b" not in output


@pytest.mark.parametrize("page", [(404, b""), (200, b"<html>"), (200, b"[]"), (200, b"{}")])
@pytest.mark.parametrize("command", ["status", "chat"])
def test_another_kind_of_server_is_told_from_a_router(disagg, server, command, page):
    server.pages = {"/status": page, "/v1/models": page}
    result = disagg(command, "--url", server.url)
    assert result.exit_code == 1
    assert "a disagg router" in result.stderr


def test_with_no_server_the_error_says_how_to_start_one(disagg, closed_url):
    result = disagg("status", "--url", closed_url)
    assert result.exit_code == 1
    assert "Connection refused. Start `disagg serve`" in result.stderr


@pytest.mark.parametrize("url", ["", "file:///", "http://", "127.0.0.1:port", "http://[::1"])
def test_a_url_that_cannot_work_is_refused(disagg, url):
    result = disagg("status", "--url", url)
    assert result.exit_code == 2
    assert "write an address such as" in result.stderr


def test_a_password_in_a_url_is_refused_and_not_repeated(disagg, server):
    result = disagg("status", "--url", server.url.replace("://", "://me:hunter2@"))
    assert (result.exit_code, "hunter2" in result.output) == (2, False)


def test_piped_input_is_one_message_and_no_proxy_is_used(disagg, server, closed_url, monkeypatch):
    monkeypatch.setenv("http_proxy", closed_url)
    monkeypatch.setenv("no_proxy", "")
    server.answers = [(200, event("A\x1b") + b": alive\n\n" + event("B", "length") + DONE)]
    url = server.url.removeprefix("http://") + "/v1/"
    result = disagg("chat", "--url", url, stdin="é\r\ntwo\r\n".encode("utf-16"))
    assert (result.exit_code, result.stdout) == (0, "A\\x1bB\n")
    assert "token limit" in result.stderr
    assert server.chats == [[{"role": "user", "content": "é\ntwo"}]]


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ((429, b'{"error": {"message": "the queue is full"}}'), "the queue is full (HTTP 429)"),
        ((200, event("a") + b'data: {"error": {"message": "lost"}}\n\n' + DONE), "Error: lost"),
        ((200, event("a")), "the answer was cut off"),
    ],
)
def test_a_failed_or_cut_off_answer_is_never_a_success(disagg, server, answer, expected):
    server.answers = [answer]
    result = disagg("chat", "--url", server.url, stdin="hi")
    assert result.exit_code == 1
    assert expected in result.stderr


@contextlib.contextmanager
def in_a_terminal(*command):
    """Gives the process, and a function that types keys and reads until some text shows."""
    ours, theirs = pty.openpty()
    # A session leader that opens a terminal takes it for its own, and so gets its Ctrl-C.
    script = f'exec "$@" <>{os.ttyname(theirs)} >&0 2>&0'
    process = subprocess.Popen(
        [*HEEDING_SIGNALS, "sh", "-c", script, "sh", *command],
        start_new_session=True,
    )

    def press(keys, until):
        # Python misses a signal that comes just as it is about to block, until the next one.
        for _ in attempts(TIMEOUT_S):
            if psutil.Process(process.pid).status() == psutil.STATUS_SLEEPING:
                break
        os.write(ours, keys.encode())
        shown = b""
        while until.encode() not in shown:
            assert select.select([ours], [], [], TIMEOUT_S)[0], shown
            shown += os.read(ours, 4096)
        return shown.decode()

    try:
        yield process, press
    finally:
        process.kill()
        process.wait()
        os.close(ours)
        os.close(theirs)


def test_a_conversation_keeps_its_history_through_ctrl_c_and_errors(server):
    server.answers = [
        (200, event("Once upon"), "stall"),
        (400, b'{"error": {"message": "too long"}}'),
        (200, event("Fine", "stop") + DONE),
        (200, event("Hello", "stop") + DONE),
    ]
    with in_a_terminal(*DISAGG, "chat", "--url", server.url, "--system=S") as (process, press):
        press("", until="> ")
        press("story\n", until="Once upon")
        assert "stopped" in press("\x03", until="> ")
        assert server.disconnected.wait(TIMEOUT_S)
        assert "Error: too long" in press("refused\n", until="> ")
        assert "Fine" in press("go on\n", until="> ")
        press("/clear\n", until="> ")
        assert "Hello" in press("anew\n", until="> ")
        press("\x04", until="\n")
        assert process.wait(TIMEOUT_S) == 0
    contents = [[message["content"] for message in chat] for chat in server.chats]
    assert contents[2:] == [["S", "story", "Once upon", "go on"], ["S", "anew"]]
