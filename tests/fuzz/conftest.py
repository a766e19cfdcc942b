import gc
from pathlib import Path
from types import SimpleNamespace

import pytest

from disagg_api.spec_file import parse_spec
from disagg_router.discovery import Endpoint
from disagg_router.text.tokenizer import Tokenizer
from tests.fuzz.tracebacks import tracebacks
from tests.support.models import tiny_model
from tests.support.workers import worker_process

TEMPLATE = (
    "{{ tools | tojson }}{{ documents }}{{ reasoning_effort }}{% for m in messages %}"
    "{{ m.role }}: {{ m.content }}{% for call in m.tool_calls %}<tool_call>"
    "{{ call.function | tojson }}</tool_call>{% endfor %}{% endfor %}"
    "{% if enable_thinking %}<think>{% else %}</think>{% endif %}"
)


@pytest.fixture(scope="session")
def spec(tmp_path_factory):
    model = tiny_model(tmp_path_factory.mktemp("model"), small_vocabulary=True)
    return parse_spec(
        {
            "model": {"name": str(model), "servedName": "m"},
            "engine": {"transport": "tcp", "threads": 1, "maxSeqLen": 512, "maxBatchTokens": 128},
            "router": {"chatTemplate": TEMPLATE, "maxQueue": 4096, "requestLog": "withPrompts"},
        }
    )


@pytest.fixture(scope="session")
def tokenizer(spec):
    return Tokenizer(Path(spec.model.name), spec.router)


@pytest.fixture(scope="session")
def running_workers(spec, tmp_path_factory):
    folder = tmp_path_factory.mktemp("workers")
    with (
        worker_process(folder / "prefill", spec.as_written()) as prefill,
        worker_process(folder / "decode", spec.as_written(), flags=["--role=decode"]) as decode,
    ):
        for process in (prefill, decode):
            process.wait_until_it_says("ready: ")
        endpoints = [Endpoint("prefill", prefill.address), Endpoint("decode", decode.address)]
        yield SimpleNamespace(prefill=prefill, decode=decode, endpoints=endpoints)


@pytest.fixture
def workers(running_workers):
    yield running_workers
    for process in (running_workers.prefill, running_workers.decode):
        assert process.poll() is None, process.last_words


@pytest.fixture(autouse=True)
def earlier_garbage_is_collected():
    """A failed task logs its traceback when it is collected, in whichever test then runs."""
    gc.collect()


@pytest.fixture(autouse=True)
def nothing_logs_a_traceback(caplog):
    yield
    assert not tracebacks(caplog.get_records("call"))
