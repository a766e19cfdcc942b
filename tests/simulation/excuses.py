"""When a request may be refused. Each rule goes by what really happened, not by what was said."""

from disagg_api.errors import Code
from disagg_router.dispatch.retries import MAX_DEATHS, MAX_FAILURES
from tests.simulation.cluster import LONGEST_FREEZE_S
from tests.simulation.events import Fault, Path
from tests.simulation.network import KEEPALIVE_S
from tests.simulation.worker_process import STALL_LIMIT_S

# How long a worker may have been down, and still be given a request.
UNNOTICED_S = STALL_LIMIT_S + KEEPALIVE_S[1]


def is_excused(client, choice, error):
    """The cause, if the run gives one. `choice` is None for a request that never began."""
    if error.code is Code.CONTEXT_LENGTH_EXCEEDED:
        engine_request = client.request.engine_requests[0]
        too_long = (
            len(engine_request.prompt) + engine_request.max_tokens
            > client.cluster.scenario.max_seq_len
        )
        return too_long and Path.TOO_LONG
    if choice is None:
        return error.code is Code.OVERLOADED and _queue_was_full(client) and Path.QUEUE_FULL
    if error.code is Code.TOO_MANY_DEATHS:
        if client.request.is_poison:
            return Path.POISON_STOPPED
        return _was_unlucky(client.cluster, choice) and Path.UNLUCKY
    if error.code is Code.INTERNAL:
        return (
            choice.generation.request.sampling.seed in client.cluster.spoiled_seeds and Path.SPOILED
        )
    if not error.code.meaning.retryable:
        return None
    return _waited_too_long(client, choice) or (_failed_often(client) and Path.GAVE_UP)


def _has_a_refuge(cluster):
    """Whether a decode worker that may compute its own prompts has come to no harm."""
    scenario = cluster.scenario
    return scenario.spares_one and (scenario.fallback == "local" or not scenario.is_split)


def _queue_was_full(client):
    scenario = client.cluster.scenario
    room = scenario.max_queue
    if client.cluster.world.faults == 0:
        room += sum(w.config.max_batch_size for w in scenario.workers if w.role == "decode")
    return client.ahead is not None and client.ahead + len(client.request.engine_requests) > room


def _was_unlucky(cluster, choice):
    """Workers that had it really went down, and the router had no way to know of a safer one."""
    failed_on, since = choice.generation.history.failed_on, choice.progress_at - UNNOTICED_S
    hits = cluster.world.hits
    # A frozen router hears of a token, and of the death that followed it, only when it thaws.
    since -= LONGEST_FREEZE_S if hits[Fault.FREEZE_ROUTER] else 0
    if sum(str(w) in failed_on and at > since for w, at in cluster.down_at.items()) < MAX_DEATHS:
        return False
    if not _has_a_refuge(cluster) or hits[Fault.KILL_ROUTER] or hits[Fault.FREEZE_ROUTER]:
        return True
    return bool(choice.weights) or failed_on[-1] in cluster.first_decodes


def _waited_too_long(client, choice):
    cluster = client.cluster
    timeout_s = cluster.scenario.queue_timeout_s
    if cluster.world.loop.now - choice.progress_at < timeout_s - 0.01:
        return None
    if choice.weights is not None and all(w.weights != choice.weights for w in cluster.workers):
        return Path.MODEL_GONE
    return cluster.scenario.is_impatient and Path.QUEUE_TIMEOUT


def _failed_often(client):
    faults = client.cluster.world.faults - client.faults_before
    return faults >= MAX_FAILURES // 2 and not _has_a_refuge(client.cluster)
