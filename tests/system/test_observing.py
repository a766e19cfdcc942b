"""Real workers' figures in the request log, and their spans at a collector."""

import json
import os
import re
import signal
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.support.deployment import deploy
from tests.support.traffic import arguments, client
from tests.support.trouble import busy

TRACE, CALLER = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"


@pytest.fixture(scope="module")
def collector():
    spans = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            assert self.path == "/v1/traces"
            body = self.rfile.read(int(self.headers["Content-Length"]))
            for batch in ExportTraceServiceRequest.FromString(body).resource_spans:
                service = attributes(batch.resource)["service.name"]
                spans.extend((service, span) for scope in batch.scope_spans for span in scope.spans)
            self.send_response(200)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", spans
        server.shutdown()


def attributes(item):
    return {a.key: getattr(a.value, a.value.WhichOneof("value")) for a in item.attributes}


@pytest.fixture(scope="module")
def fleet(model, collector, faults):
    settings = {"tracing.endpoint": collector[0], "tracing.ratio": 0, "engine.maxBatchTokens": 64}
    env = faults.env | {"OTEL_BSP_SCHEDULE_DELAY": "100"}
    with deploy(model, decode=2, settings=settings, env=env) as deployment:
        yield deployment


def line_of(fleet, reply_id):
    line = json.loads(fleet.wait_for(lambda: re.search(f'{{.*"{reply_id}".*}}', fleet.log))[0])
    lengths = [phase["us"] for phase in line["phases"].values()]
    assert min(lengths) >= 0
    assert sum(lengths) == line["total_us"]
    return line


async def test_a_hand_off_has_a_transfer_phase_and_a_one_token_prompt_has_none(fleet, model):
    async with client(fleet) as api:
        split = await api.completions.create(**arguments(model, list(range(3, 153))))
        local = await api.completions.create(**arguments(model, [5]))
    line = line_of(fleet, split.id)
    assert " ".join(line["phases"]) == "receive queue prefill transfer network decode reply"
    assert (line["chunks"], line["blocks"], line["preemptions"]) == (4, 11, 0)
    assert line["transfer_bytes"] > 0
    assert line["prefill_workers"] == [fleet.workers("prefill")[0]["address"]]
    line = line_of(fleet, local.id)
    assert "transfer" not in line["phases"]
    assert (line["chunks"], line["transfer_bytes"], line["prefill_workers"]) == (1, 0, [])


async def test_one_trace_runs_from_the_caller_through_router_decode_and_prefill(
    fleet, model, collector
):
    headers = {"traceparent": f"00-{TRACE}-{CALLER}-01"}
    async with client(fleet) as api:
        await api.completions.create(**arguments(model, "Not traced, as the ratio is 0"))
        reply = await api.completions.create(**arguments(model, [9] * 40), extra_headers=headers)
    fleet.wait_for(lambda: len(collector[1]) >= 3)
    assert [span.trace_id.hex() for _, span in collector[1]] == [TRACE] * 3
    spans = dict(collector[1])
    router, decode, prefill = (spans[f"disagg-{name}"] for name in ("router", "decode", "prefill"))
    parents = [span.parent_span_id for span in (router, decode, prefill)]
    assert parents == [bytes.fromhex(CALLER), router.span_id, decode.span_id]
    assert attributes(router)["gen_ai.usage.input_tokens"] == 40
    assert attributes(decode)["disagg.output_tokens"] == 12
    assert attributes(prefill)["disagg.outcome"] == "handed_off"
    assert line_of(fleet, reply.id)["trace_id"] == TRACE


async def test_cancelled_and_migrated_requests_add_up_too(fleet, model, faults):
    request = arguments(model, "A long answer", max_tokens=150)
    async with client(fleet) as api:
        with faults.order("delay_s", 0.05):
            async with await api.completions.create(**request, stream=True) as stream:
                cancelled = await anext(stream)
            line = line_of(fleet, cancelled.id)
            assert (line["outcome"], list(line["phases"])[-1]) == ("cancelled", "decode")
            fleet.wait_for(lambda: not any(worker["requests"] for worker in fleet.workers()))

            stream = await api.completions.create(**request, stream=True)
            migrated = await anext(stream)
            os.kill(fleet.wait_for(lambda: busy(fleet, "decode"))["pid"], signal.SIGKILL)
        async for _ in stream:
            pass
    line = line_of(fleet, migrated.id)
    assert (line["outcome"], line["migrations"], line["output_tokens"]) == ("ok", 1, 150)
    assert line["phases"]["migration"]["us"] > 0
    assert len(line["decode_workers"]) == 2
