"""Real workers find on disk what earlier ones left there, and outlive a disk that fails them."""

import contextlib
import fcntl
import itertools

import pytest

from disagg_api import rpc
from disagg_api.v1 import worker_pb2 as pb
from tests.gpu.harness import GREEDY, continuation, prompt, reference_for
from tests.support.frames import outputs_of
from tests.support.models import tiny_model
from tests.support.polling import attempts
from tests.support.ports import reserved_port
from tests.support.traffic import metric
from tests.support.workers import TOKEN, worker_process

NEW_TOKENS = 6
FIRST, SECOND, THIRD = prompt(100), prompt(70), prompt(40)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """It has two groups of caches."""
    return tiny_model(tmp_path_factory.mktemp("model"), "llama4_maverick", small_vocabulary=True)


@pytest.fixture
def start(model, tmp_path):
    lives = itertools.count()

    @contextlib.contextmanager
    def start(role, *, has_disk=True, **role_spec):
        engine = {"device": "cpu", "maxSeqLen": 256, "transport": "tcp", "drainTimeout": "3s"}
        if has_disk:
            engine["kvCache"] = {"disk": {"path": str(tmp_path), "maxDelay": "1m"}}
        spec = {"model": {"name": str(model)}, "engine": engine}
        spec |= {"prefill": role_spec, "decode": role_spec}
        with worker_process(tmp_path / str(next(lives)), spec, flags=[f"--role={role}"]) as worker:
            worker.wait_until_it_says("ready: ")
            yield worker

    return start


@pytest.fixture(scope="module")
def ask(model):
    alone = reference_for(model, max_batch_tokens=256)

    async def ask(worker, tokens, **fields):
        """Checks the answer, and gives its cached tokens and those of them that came from disk."""
        submit = pb.Submit(
            id=1, token_ids=tokens, max_new_tokens=NEW_TOKENS, sampling={"top_p": 1}, **fields
        )
        outputs = []
        with contextlib.closing(rpc.GrpcDialer(TOKEN).session(worker.address)) as session:
            await session.write(pb.RouterFrame(submits=[submit]))
            while not (outputs and (outputs[-1].finish or outputs[-1].HasField("error"))):
                outputs += outputs_of(await session.read())
        answer = [token for output in outputs for token in output.token_ids]
        assert answer == continuation(alone, tokens, NEW_TOKENS, GREEDY), outputs[-1].error
        return max(output.cached_tokens for output in outputs), outputs[-1].stats.disk_tokens

    return ask


def read(worker, name):
    return metric(f"127.0.0.1:{worker.http_port}", f"disagg_worker_{name}")


def wait_until_saved(worker):
    for _ in attempts(60):
        if not read(worker, "disk_pending_blocks"):
            return


async def test_two_ranks_restore_after_a_kill_and_outlive_damage_and_a_hang(start, ask, tmp_path):
    with start("decode", parallel={"tensor": 2}) as worker:
        assert await ask(worker, SECOND) == (0, 0)
        wait_until_saved(worker)
        for file in tmp_path.rglob("*.kv"):
            file.write_bytes(file.read_bytes()[:-4] + b"\x00\x00\x80\x7f")
        assert await ask(worker, FIRST) == (0, 0)
        wait_until_saved(worker)
    with start("decode", parallel={"tensor": 2}) as worker:
        # It needs no hand-off, or it would find that there is no such worker.
        nobody = pb.Peer(address=f"127.0.0.1:{reserved_port()}", incarnation="gone")
        assert await ask(worker, FIRST, prefill=nobody) == (96, 96)
        assert read(worker, "computed_tokens_total") == 4 + NEW_TOKENS - 1
        assert await ask(worker, SECOND) == (0, 0)
        assert read(worker, "disk_faults_total") > 0
        wait_until_saved(worker)
        with (tmp_path / "disagg-kv" / "usage").open() as usage:
            fcntl.flock(usage, fcntl.LOCK_EX)
            assert await ask(worker, THIRD) == (0, 0)
            assert read(worker, "disk_pending_blocks") > 0
            worker.terminate()
            assert worker.wait(60) == 0


@pytest.mark.long
async def test_a_prefill_worker_restores_what_a_draining_one_saved(start, ask, tmp_path):
    with start("decode") as worker:
        await ask(worker, THIRD)
        wait_until_saved(worker)
        with (tmp_path / "disagg-kv" / "usage").open() as usage:
            fcntl.flock(usage, fcntl.LOCK_EX)
            await ask(worker, FIRST)
            worker.terminate()
            worker.wait_until_it_says("draining")
        assert worker.wait(60) == 0
    with start("prefill") as prefill, start("decode", has_disk=False) as decode:
        with contextlib.closing(rpc.GrpcDialer(TOKEN).session(prefill.address)) as session:
            incarnation = (await session.read()).info.incarnation
        peer = pb.Peer(address=prefill.address, incarnation=incarnation)
        assert await ask(decode, FIRST, prefill=peer) == (96, 96)
