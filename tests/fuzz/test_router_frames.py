"""Changed WorkerFrames, to the real router."""

import asyncio
import json

import aiohttp
import grpc

from disagg_api import rpc
from disagg_api.errors import Code
from disagg_api.v1 import worker_pb2 as pb
from disagg_router.discovery import Endpoint
from tests.fuzz.mutations import cases, mutate_message
from tests.router.scripted import ScriptedWorker, undisturbed
from tests.support.polling import until
from tests.support.routers import listening, running_router

PLAIN = {"prompt": [70, 71, 72], "max_tokens": 3, "temperature": 0, "return_token_ids": True}
CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 3, "logprobs": True}
REQUESTS = [
    ("/v1/completions", PLAIN | {"return_stats": True}),
    ("/v1/completions", PLAIN | {"echo": True, "logprobs": 2, "stream": True}),
    ("/v1/completions", PLAIN | {"prompt_logprobs": 1, "max_tokens": 0, "echo": True}),
    ("/v1/chat/completions", CHAT | {"top_logprobs": 2, "prompt_logprobs": 1}),
]
REPORTS = ["/status", "/status/requests", "/status/load", "/metrics", "/v1/models"]
HANG_S = 120


class Liar(ScriptedWorker):
    """Lies from the first submit of a round until it repents."""

    def __init__(self, **info):
        super().__init__(**info)
        self.rng = self._next_rng = None
        self.on_submit = self._start_lying
        self._one_session = asyncio.Lock()

    async def session(self, stream):
        # The router may dial again before the end of its last session has been seen here.
        async with self._one_session:
            await super().session(stream)

    async def begin_round(self, rng, fleet):
        """A lie that is still on its way could keep every request of this round from coming."""
        self.update(pid=self.info.pid + 1)
        await until(lambda: [w.info.pid for w in fleet.ready_workers.decodes] == [self.info.pid])
        self.submits.clear()
        self._next_rng = rng

    def _start_lying(self, submit):
        self.rng = self._next_rng

    def send(self, *outputs, info=None):
        load = pb.WorkerLoad(requests=len(self.running), kv_total=64, kv_free=64, work={"steps": 1})
        frame = pb.WorkerFrame(info=info, load=load, outputs=outputs)
        if self.rng:
            for message in (frame, *frame.outputs):
                if self.rng.random() < 0.4:
                    mutate_message(self.rng, message)
        self._frames.put_nowait(frame)

    def repent(self):
        """Gives back every request, since a lie may have hidden its end."""
        self.rng = self._next_rng = None
        self.update()
        error = pb.Error(code=Code.DRAINING.value)
        self.send(*(pb.Output(id=submit.id, error=error) for submit in self.submits))


def router_for(endpoint, spec, tokenizer):
    # An answer that began under a false fingerprint waits this long for a worker that has it.
    settings = spec.router.model_copy(update={"queue_timeout": "1s"})
    spec = spec.with_replicas({"prefill": 0}).model_copy(update={"router": settings})
    return running_router(spec, tokenizer, [endpoint])


async def post(http, path, body):
    async with http.post(path, json=body) as response:
        return response.status, await response.text()


async def test_worker_frames(spec, tokenizer):
    liar = Liar(vocab_size=1 << 15)
    liar.stats = pb.Stats(queue_s=0.001, prefill_s=0.001, drafted=[2, 1], accepted=[1])
    async with (
        listening(liar) as endpoint,
        router_for(endpoint, spec, tokenizer) as router,
        aiohttp.ClientSession(router.url, timeout=aiohttp.ClientTimeout(HANG_S)) as http,
    ):
        for rng in cases(25):
            await liar.begin_round(rng, router.dispatcher.fleet)
            asking = asyncio.gather(*(post(http, *request) for request in REQUESTS))
            await until(lambda: liar.submits and not liar.running)
            liar.update()
            for path in REPORTS:
                async with http.get(path) as response:
                    assert response.status == 200
            liar.repent()
            for status, text in await asking:
                assert status != 500, text
                assert "internal_error" not in text
        await liar.begin_round(None, router.dispatcher.fleet)
        answer = json.loads((await post(http, *REQUESTS[0]))[1])
        assert answer["choices"][0]["token_ids"] == undisturbed(PLAIN["prompt"], 3)
        assert router.dispatcher.running == router.dispatcher.waiting == 0


async def test_bytes_that_are_no_message_end_only_their_session(spec, tokenizer):
    async def babble(_, context):
        await context.write(b"\xff")
        await context.read()

    handlers = {"Session": grpc.stream_stream_rpc_method_handler(babble)}
    server = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler(rpc.SERVICE, handlers)])
    endpoint = Endpoint("decode", f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}")
    await server.start()
    try:
        async with router_for(endpoint, spec, tokenizer) as router:
            fleet = router.dispatcher.fleet
            await until(lambda: any("not a message" in worker.detail for worker in fleet.workers))
    finally:
        await server.stop(None)
