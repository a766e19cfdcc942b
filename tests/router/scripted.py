"""A worker that speaks the real protocol, with a model that a test can predict and interrupt."""

import asyncio
import contextlib
import itertools
import math

from disagg_api.spec import Spec
from disagg_api.streams import StreamEndedError
from disagg_api.v1 import worker_pb2 as pb

TOKEN = "test-token"

_lives = itertools.count(1)


def make_spec(model="some/model", prefills=0, **router):
    return Spec.model_validate(
        {
            "model": {"name": str(model), "servedName": "org/model"},
            "prefill": {"replicas": prefills},
            "router": router,
        }
    )


def next_token(context, sampling):
    """Depends on every earlier token, so a wrong replay changes all that follows."""
    key = (sampling.seed, sampling.choice) if sampling.temperature else ()
    return 1000 + hash((*context, *key)) % 20000


def scored(token):
    return pb.Logprobs(logprob=-token, top_token_ids=[2, 3], top_logprobs=[-0.5, -math.inf])


def undisturbed(prompt, count, sampling=None):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(next_token(tokens, sampling or pb.Sampling()))
    return tokens[len(prompt) :]


def frame_of(outputs, **fields):
    """In the short form, if it is one token and nothing else."""
    match outputs:
        case [one] if one == pb.Output(id=one.id, token_ids=one.token_ids[:1] or [0]):
            return pb.WorkerFrame(next_ids=[one.id], next_token_ids=one.token_ids, **fields)
    return pb.WorkerFrame(outputs=outputs, **fields)


class ScriptedWorker:
    def __init__(self, role="decode", **info):
        self.info = pb.WorkerInfo(
            **{
                "incarnation": f"life-{next(_lives)}",
                "role": role,
                "pid": 4242,
                "state": pb.WORKER_STATE_READY,
                "fingerprint": "model-a",
                "device": "cpu",
                "kernels": "reference",
                "transport": "tcp",
                "max_seq_len": 2048,
                "max_batch_size": 8,
                "bans_tokens": True,
            }
            | info
        )
        self.submits, self.cancels, self.peers = [], [], []
        self.commit, self.weight_peers = None, []
        self.running = {}
        self.most_running = 0
        self.step_s = 0
        self.tokens_per_frame = 1
        # Tokens to give in place of the model's, and how many to give before waiting for ever.
        self.script = None
        # What it says of each request, with the first token and the last.
        self.stats = None
        self.hold_after = None
        # Reported in place of its own.
        self.fixed_load = None
        # Called with each Submit; a pb.Error that it returns is the answer.
        self.on_submit = lambda submit: None
        # The outcome of a trial transfer: "" for success, or None for no outcome yet.
        self.trial_error = ""
        self._frames = asyncio.Queue()

    def update(self, **info):
        for name, value in info.items():
            setattr(self.info, name, value)
        self.send(info=self.info)

    def send(self, *outputs, info=None):
        load = pb.WorkerLoad(requests=len(self.running), kv_total=64, kv_free=60, kv_cached=4)
        self._frames.put_nowait(frame_of(outputs, info=info, load=self.fixed_load or load))

    def fail_all(self, code, message):
        for request_id in list(self.running):
            self.running.pop(request_id).cancel()
            self.send(pb.Output(id=request_id, error=pb.Error(code=code.value, message=message)))

    def end_trials(self):
        del self.info.pairings[:]
        for peer in self.peers if self.trial_error is not None else ():
            self.info.pairings.add(incarnation=peer.incarnation, error=self.trial_error)
        self.update()

    async def session(self, stream):
        self._frames = asyncio.Queue()
        self.update()
        writer = asyncio.create_task(self._write(stream))
        try:
            with contextlib.suppress(StreamEndedError):
                while True:
                    self._apply(await stream.read())
        finally:
            for task in (writer, *self.running.values()):
                task.cancel()
            self.running.clear()

    async def prefill(self, stream):
        raise AssertionError("a router never opens a transfer session")

    async def _write(self, stream):
        with contextlib.suppress(StreamEndedError):
            while True:
                await stream.write(await self._frames.get())

    def _apply(self, frame):
        if frame.HasField("prefill_peers"):
            self.peers = list(frame.prefill_peers.peers)
            self.end_trials()
        if frame.HasField("weight_peers"):
            self.weight_peers = list(frame.weight_peers.addresses)
        if frame.HasField("commit"):
            self.commit = frame.commit
        for submit in frame.submits:
            self.submits.append(submit)
            if error := self.on_submit(submit):
                self.send(pb.Output(id=submit.id, error=error))
            else:
                self.running[submit.id] = asyncio.create_task(self._generate(submit))
                self.most_running = max(self.most_running, len(self.running))
        for request_id in frame.cancels:
            self.cancels.append(request_id)
            if task := self.running.pop(request_id, None):
                task.cancel()

    async def _generate(self, submit):
        context = list(submit.token_ids)
        output = pb.Output(id=submit.id, cached_tokens=2, stats=self.stats)
        if submit.logits_params.HasField("prompt_logprobs"):
            output.prompt_logprobs.extend(map(scored, context[1:]))
        for count in itertools.count():
            if count == self.hold_after:
                await asyncio.Event().wait()
            await asyncio.sleep(self.step_s)
            token = self.script[count] if self.script else next_token(context, submit.sampling)
            context.append(token)
            output.token_ids.append(token)
            if submit.logits_params.HasField("logprobs"):
                output.logprobs.append(scored(token))
            if token in submit.stop_token_ids or count + 1 == submit.max_new_tokens:
                output.finish = (
                    pb.FINISH_STOP if token in submit.stop_token_ids else pb.FINISH_LENGTH
                )
                del self.running[submit.id]
                self.send(output)
                return
            if len(output.token_ids) == self.tokens_per_frame:
                self.send(output)
                output = pb.Output(id=submit.id)
