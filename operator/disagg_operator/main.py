"""The operator's process: it stands by until it holds the Lease, and leads until it loses it."""

import asyncio
import logging
import signal
from contextlib import suppress
from dataclasses import dataclass

from disagg_api.kubernetes_client import ApiError, Client, connect
from disagg_operator.autoscaler.service import Autoscaler
from disagg_operator.controller import tokens
from disagg_operator.controller.election import RETRY_S, Election
from disagg_operator.controller.loop import Controller
from disagg_operator.controller.monitoring import Health, Metrics, serving
from disagg_operator.controller.reconciler import Reconciler
from disagg_operator.controller.writer import Writer
from disagg_operator.settings import Settings

# Liveness fails this long after a relist was due.
OVERDUE_S = 120

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Options:
    # The one namespace to serve, or None for all.
    namespace: str | None
    # Where the Lease and the token key are kept.
    home_namespace: str
    identity: str
    host: str
    port: int
    resync_s: float


def run(settings: Settings, options: Options) -> None:
    """Returns after SIGTERM or SIGINT. Raises ConfigError."""
    asyncio.run(_run(settings, options))


async def _run(settings: Settings, options: Options) -> None:
    health, metrics = Health(options.resync_s + OVERDUE_S), Metrics()
    async with connect() as client, serving(health, metrics, options.host, options.port):
        election = Election(client, options.home_namespace, options.identity)
        working = asyncio.create_task(
            _stand_by(client, election, health, metrics, settings, options)
        )
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, working.cancel)
        with suppress(asyncio.CancelledError):
            await working
        await election.release()


async def _stand_by(
    client: Client,
    election: Election,
    health: Health,
    metrics: Metrics,
    settings: Settings,
    options: Options,
) -> None:
    logger.info("%s is waiting for the Lease", options.identity)
    while True:
        try:
            if await election.claim():
                token_key = await tokens.load_key(client, options.home_namespace)
                writer, autoscaler = Writer(client, token_key), Autoscaler(client)
                controller = Controller(
                    client,
                    Reconciler(client, writer, settings, metrics, autoscaler.note),
                    settings,
                    namespace=options.namespace,
                    relist_s=options.resync_s,
                    on_relist=health.note_progress,
                )
                with metrics.leading():
                    await _lead(controller, autoscaler, election)
            else:
                health.note_progress()
        except ApiError as error:
            logger.warning("cannot take the lead: %s", error)
        await asyncio.sleep(RETRY_S)


async def _lead(controller: Controller, autoscaler: Autoscaler, election: Election) -> None:
    logger.info("leading")
    async with asyncio.TaskGroup() as tasks:
        duties = [tasks.create_task(each.run()) for each in (controller, autoscaler)]
        await election.hold()
        for duty in duties:
            duty.cancel()
    logger.warning("lost the Lease; standing by")
