"""One worker as its peers see it: its identity, its state, and the two RPCs.

It knows nothing of gRPC, torch or threads, so it runs unchanged in the simulator.
"""

import asyncio
import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from disagg_api.errors import Code, RequestError
from disagg_api.streams import Dialer, PrefillStream, SessionStream
from disagg_api.v1 import worker_pb2 as pb
from disagg_worker.core.kv_layout import KvLayout
from disagg_worker.core.request import Finish, Peer, Request
from disagg_worker.core.scheduler_config import SchedulerConfig
from disagg_worker.engine.adapters import AdapterAgent, AdapterLoader
from disagg_worker.engine.engine import Engine, RunStep, RunSwaps, Watcher
from disagg_worker.engine.waiting import CompileGrammar
from disagg_worker.kv_disk.ranks import DiskSetup
from disagg_worker.kv_disk.tier import DiskTier
from disagg_worker.kv_transfer.agent import TransferAgent
from disagg_worker.kv_transfer.context import Traced, TransferContext, untraced
from disagg_worker.kv_transfer.fetcher import Fetcher
from disagg_worker.kv_transfer.receiver import Receiver
from disagg_worker.kv_transfer.sender import refuse, serve_session
from disagg_worker.scheduler.scheduler import Scheduler
from disagg_worker.server.messages import KVEventEncoder
from disagg_worker.server.session import Session
from disagg_worker.utils.tasks import Background

# Part of the fingerprint. Raise it when old and new workers could misread each other.
PROTOCOL_VERSION = 7
FLUSH_LIMIT_S = 1.0
COMMIT_WAIT_S = 5.0
# How long a drained worker stays for its KV to be fetched. Supervisors allow it 5 s or more.
LINGER_S = 3.0
_SHUTTING_DOWN = "the worker is shutting down"


@dataclass(frozen=True, slots=True)
class Identity:
    role: str
    incarnation: str
    address: str
    probe_address: str
    pid: int
    device_id: str = ""


@dataclass(frozen=True, slots=True)
class LoadedModel:
    run_step: RunStep
    config: SchedulerConfig
    layout: KvLayout
    # One for each rank.
    agents: Sequence[TransferAgent]
    transport: str
    fingerprint: str
    device: str
    kernels: str
    # The kernel that was chosen for each operation.
    operations: Mapping[str, str] = field(default_factory=dict)
    follower_pids: Sequence[int] = ()
    prepare: CompileGrammar | None = None
    # Set if offloading is on.
    run_swaps: RunSwaps | None = None
    source: pb.ModelSource | None = None
    tokenizer_files: bytes = b""
    takes_both_roles: bool = False
    disk: DiskSetup | None = None
    # One for each rank, if it serves adapters.
    adapter_agents: Sequence[AdapterAgent] = ()


def _rounding(model: LoadedModel) -> str:
    """Names what decides the last bits of its KV. On a GPU the batch does, so all are alike."""
    if model.device != "cpu":
        return "any"
    ranks = model.layout.topology
    kernels = sorted({model.kernels, *model.operations.values()})
    return f"{kernels} tp={ranks.tensor} ep={ranks.expert} dp={ranks.dp_size}"


class Worker:
    def __init__(
        self,
        identity: Identity,
        dialer: Dialer,
        on_crash: Callable[[BaseException], None],
        traced: Traced = untraced,
        peer_timeout_s: float = 0.0,
    ) -> None:
        self.identity = identity
        self.state = pb.WORKER_STATE_STARTING
        self.detail = "starting"
        self.network = pb.Network()
        # These are set once the model is loaded.
        self.context: TransferContext | None = None
        self._receiver: Receiver | None = None
        self._fetcher: Fetcher | None = None
        self._adapters: AdapterLoader | None = None
        self.disk: DiskTier | None = None
        self._model_info = pb.WorkerInfo()
        self._dialer = dialer
        self._on_crash = on_crash
        self._traced = traced
        self._peer_timeout_s = peer_timeout_s
        self._background = Background(on_crash)
        self._sessions: list[Session] = []
        self._changed = asyncio.Event()
        self._tokenizer_files = b""
        self._commit, self._commit_heard = "", asyncio.Event()
        self._weight_peers: list[str] = []
        self._tell_weight_peers: Callable[[list[str]], None] = lambda addresses: None

    # ---- Lifecycle ----

    async def deployed_commit(self) -> str:
        """Returns the commit that the other workers run, if a router says so in time."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(COMMIT_WAIT_S):
                await self._commit_heard.wait()
        return self._commit

    def watch_weight_peers(self, tell: Callable[[list[str]], None]) -> None:
        """Tells which workers have the model's files, now and whenever a router names some."""
        self._tell_weight_peers = tell
        tell(self._weight_peers)

    async def start(self, model: LoadedModel) -> None:
        """Starts the engine, and is ready once a transfer to itself works. Raises RequestError."""
        me, config = self.identity, model.config
        scheduler = Scheduler(config)
        engine = Engine(
            scheduler, model.run_step, self._load_changed, model.prepare, model.run_swaps
        )
        self._adapters = AdapterLoader(engine, model.adapter_agents, self._background)
        if model.disk is not None:
            self.disk = DiskTier(engine, model.layout, model.disk, self._background)
        fingerprint = f"v{PROTOCOL_VERSION}-{model.fingerprint}"
        self.context = TransferContext(
            me.incarnation,
            fingerprint,
            model.layout,
            model.agents,
            model.transport,
            engine,
            peer_timeout_s=self._peer_timeout_s,
        )
        self._receiver = Receiver(self.context, self._dialer, self._background, self._announce)
        self._fetcher = Fetcher(self.context, self._receiver.open_for_fetches, self._background)
        self._background.start(engine.run())
        self.set_progress(f"trying a transfer over {model.transport}")
        await self._receiver.try_transfer(Peer(me.address, me.incarnation))
        self._tokenizer_files = model.tokenizer_files
        self._model_info = pb.WorkerInfo(
            source=model.source,
            fingerprint=fingerprint,
            device=model.device,
            kernels=model.kernels,
            operations=model.operations,
            transport=model.transport,
            vocab_size=config.vocab_size,
            max_seq_len=config.max_seq_len,
            max_batch_size=config.max_batch_size,
            block_tokens=config.block_tokens,
            never_pauses=config.reserve,
            bans_tokens=True,
            knows_adapters=True,
            takes_both_roles=model.takes_both_roles,
            rounding=_rounding(model) if config.prefix_reuse else "",
            rank_pids=[me.pid, *model.follower_pids],
        )
        if self.state == pb.WORKER_STATE_STARTING:
            self._set_state(pb.WORKER_STATE_READY, "")
            self.peers_changed()

    def set_progress(self, progress: str) -> None:
        if self.state == pb.WORKER_STATE_STARTING:
            self._set_state(self.state, progress)

    def set_network(self, network: pb.Network) -> None:
        if network != self.network:
            self.network = network
            self._announce()

    async def drain(self, limit_s: float, max_limit_s: float) -> None:
        """Refuses new work, runs for up to `limit_s`, and returns the rest to be migrated.

        Short answers end undisturbed in the first half, and the others are moved in the second.
        Streams that no other worker could resume run on, for up to `max_limit_s` in all."""
        if self.state == pb.WORKER_STATE_UNAVAILABLE:
            return
        self._set_state(pb.WORKER_STATE_DRAINING, "")
        now = asyncio.get_running_loop().time
        ends_at = now() + limit_s
        if self.context is not None:
            engine, error = self.context.engine, RequestError(Code.DRAINING, _SHUTTING_DOWN)
            sharing = engine.scheduler.sharing

            def offer_the_begun() -> bool:
                for session in self._sessions if engine.scheduler.config.prefix_reuse else ():
                    session.offer_answers(sharing.offer)
                return engine.requests > 0

            def keep_only_the_stranded() -> bool:
                offer_the_begun()
                for session in self._sessions:
                    for request in session.requests:
                        stays = session.has_no_successor and request.has_begun
                        if request.outcome is None and not stays:
                            engine.end(request, error)
                return any(r.outcome is None for s in self._sessions for r in s.requests)

            await self._wait_while(lambda: engine.requests > 0, limit_s / 2)
            await self._wait_while(offer_the_begun, limit_s / 2)
            await self._wait_while(keep_only_the_stranded, max_limit_s - limit_s)
            engine.end_all(error)
            await self._wait_while(
                lambda: bool(sharing.copies) or any(s.needs_kv for s in self._sessions), LINGER_S
            )
            await self._wait_while(lambda: bool(sharing.copies), ends_at - now())
        await self.flush()
        if self.disk is not None:
            await self.disk.saver.flush(ends_at - now())

    async def _wait_while(self, is_busy: Callable[[], bool], limit_s: float) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(limit_s):
                while is_busy():
                    self._changed.clear()
                    await self._changed.wait()

    def fail(self, error: RequestError) -> None:
        """Fails permanently: every request ends with this error, and no other is accepted."""
        self._set_state(pb.WORKER_STATE_UNAVAILABLE, error.message)
        if self.context is not None:
            self.context.engine.end_all(error)

    async def flush(self) -> None:
        """Waits briefly for each session to send its pending frames."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(FLUSH_LIMIT_S):
                for session in list(self._sessions):
                    await session.flushed()

    async def flush_to_a_router(self) -> None:
        """Waits briefly for a router to connect, so that a failure at start-up is heard."""
        await self._wait_while(lambda: not self._sessions, FLUSH_LIMIT_S)
        await self.flush()

    def _set_state(self, state: "pb.WorkerState.ValueType", detail: str) -> None:
        self.state, self.detail = state, detail
        self._announce()

    def _announce(self) -> None:
        for session in self._sessions:
            session.wake()

    def _load_changed(self) -> None:
        if self.disk is not None:
            self.disk.poll()
        if self._adapters is not None:
            self._adapters.poll()
        self._changed.set()
        for session in self._sessions:
            session.load_changed()

    # ---- The RPCs ----

    async def session(self, stream: SessionStream) -> None:
        session = Session(self, stream)
        self._sessions.append(session)
        self._load_changed()
        try:
            await session.run()
        except Exception as error:
            self._on_crash(error)
        finally:
            self._sessions.remove(session)
            self.peers_changed()

    async def prefill(self, stream: PrefillStream) -> None:
        if self.context is None:
            await refuse(stream, RequestError(Code.UNAVAILABLE, "the worker is still loading"))
            return
        try:
            await serve_session(self.context, stream, self)
        except Exception as error:
            self._on_crash(error)

    def _check_accepting(self, role: str) -> None:
        if self.state == pb.WORKER_STATE_DRAINING:
            raise RequestError(Code.DRAINING, _SHUTTING_DOWN)
        if self.state != pb.WORKER_STATE_READY:
            raise RequestError(Code.UNAVAILABLE, f"the worker is not ready: {self.detail}")
        if role != self.identity.role and not self._model_info.takes_both_roles:
            raise RequestError(Code.UNAVAILABLE, f"this is not a {role} worker")

    # ---- For sessions ----

    @property
    def lends(self) -> bool:
        return self.state in (pb.WORKER_STATE_READY, pb.WORKER_STATE_DRAINING)

    def prefill_job(self, request: Request, watcher: Watcher) -> None:
        self._check_accepting("prefill")
        self._submit(request, watcher)

    def _submit(self, request: Request, watcher: Watcher) -> None:
        assert self.context is not None
        assert self._fetcher is not None
        assert self._adapters is not None
        self._adapters.start(request)
        self.context.engine.submit(request, self._traced(request, watcher))
        self._fetcher.start(request)

    def generate(self, request: Request, watcher: Watcher) -> None:
        self._check_accepting("decode")
        assert self._receiver is not None
        receiver = self._receiver
        if request.params and (source := request.params.prefill):
            request.gives_way = source.incarnation < self.identity.incarnation

        def follow(_: Request) -> None:
            if request.in_transfer:
                receiver.on_request_changed(request)
            watcher(request)

        self._submit(request, follow)

    def cancel(self, request: Request) -> None:
        if self.context is not None:
            self.context.engine.end(request, Finish.CANCELLED)

    def on_commit(self, commit: str) -> None:
        self._commit = commit or self._commit
        self._commit_heard.set()

    def on_weight_peers(self, addresses: list[str]) -> None:
        self._weight_peers = addresses
        self._tell_weight_peers(addresses)

    def tokenizer_files(self) -> bytes:
        return self._tokenizer_files

    def peers_changed(self) -> None:
        self._changed.set()
        if self._receiver is not None and self.state != pb.WORKER_STATE_UNAVAILABLE:
            self._receiver.pair_with(p for session in self._sessions for p in session.prefill_peers)

    def subscribe_kv_events(self) -> KVEventEncoder | None:
        """Returns None until the model is loaded. A router asks only workers that are ready."""
        return KVEventEncoder(self.context.engine.scheduler) if self.context else None

    def info(self) -> pb.WorkerInfo:
        me = self.identity
        trials = self._receiver.trial_results() if self._receiver else {}
        info = pb.WorkerInfo(
            incarnation=me.incarnation,
            role=me.role,
            pid=me.pid,
            device_id=me.device_id,
            probe_address=me.probe_address,
            state=self.state,
            detail=self.detail,
            network=self.network,
            pairings=[pb.Pairing(incarnation=peer, error=why) for peer, why in trials.items()],
        )
        info.MergeFrom(self._model_info)
        return info

    def load(self) -> pb.WorkerLoad:
        if self.context is None:
            return pb.WorkerLoad()
        scheduler = self.context.engine.scheduler
        usage, totals = scheduler.usage, scheduler.totals
        work = pb.Work(
            steps=totals.steps,
            computed_tokens=totals.computed_tokens,
            generated_tokens=totals.generated_tokens,
        )
        work.MergeFrom(self.context.engine.work)
        requests = [*scheduler.waiting, *scheduler.active]
        if copies := scheduler.sharing.copies:
            requests = [request for request in requests if request not in copies]
        return pb.WorkerLoad(
            routers=len(self._sessions),
            step_target_s=self.context.engine.pacer.target_s * self.context.engine.has_streams,
            context_tokens=sum([len(request.tokens) for request in requests]),
            requests=self.context.engine.requests,
            waiting=len(scheduler.waiting),
            prompts_for_others=sum([r.params is None and not r.outcome for r in requests]),
            pending_tokens=sum([r.uncomputed for r in requests if r not in scheduler.transfers]),
            handoffs=self.context.totals.handoffs,
            kv_total=usage.total,
            kv_free=usage.free,
            kv_cached=usage.cached,
            kv_held=usage.held,
            free_tokens=scheduler.free_tokens,
            work=work,
        )
