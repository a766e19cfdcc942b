"""Watches, through kopf, that enqueue the deployment of each changed object. kopf writes nothing.

kopf takes over its event loop, and exits on an error that outlasts its retries. So it runs on a
thread of its own, which restarts it.
"""

import asyncio
import logging
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, cast

import kopf

from disagg_api.kubernetes import DEPLOYMENT_LABEL, Kind
from disagg_api.kubernetes_client import PAGE_ITEMS, load_configuration
from disagg_operator.resources.kinds import DISAGG_DEPLOYMENT
from disagg_operator.resources.owner import MANAGER

# Takes a deployment's namespace and name.
Wake: TypeAlias = Callable[[str, str], object]

RETRY_S = 2.0
_STOP_POLL_S = 0.2

logger = logging.getLogger(__name__)


async def watch(children: Sequence[Kind], namespace: str | None, wake: Wake) -> None:
    """Until cancelled, calls `wake` on this loop for each change to a deployment or its objects."""
    loop, stop = asyncio.get_running_loop(), threading.Event()

    def wake_from_thread(namespace: str, name: str) -> None:
        if not stop.is_set():
            loop.call_soon_threadsafe(wake, namespace, name)

    def keep_watching() -> None:
        while not stop.is_set():
            try:
                asyncio.run(_run_kopf(children, namespace, wake_from_thread, stop))
            except Exception as error:
                logger.warning("the watches ended, and will start again: %r", error)
            stop.wait(RETRY_S)

    # kopf would log each event, and each retry of each watch.
    logging.getLogger("kopf").setLevel(logging.CRITICAL)
    threading.Thread(target=keep_watching, name="kopf", daemon=True).start()
    try:
        await asyncio.Future()
    finally:
        stop.set()


async def _run_kopf(
    children: Sequence[Kind], namespace: str | None, wake: Wake, stop: threading.Event
) -> None:
    stop_flag = asyncio.Event()
    running = asyncio.create_task(
        kopf.operator(
            registry=_registry(children, wake),
            settings=_settings(children),
            standalone=True,
            # Unused, but kopf would make one from the user's name, which a pod's user may lack.
            identity=cast("Any", MANAGER),
            clusterwide=namespace is None,
            namespaces=[namespace] if namespace else [],
            stop_flag=stop_flag,
        )
    )
    while not (stop.is_set() or running.done()):
        await asyncio.wait([running], timeout=_STOP_POLL_S)
    stop_flag.set()
    await running


def _registry(children: Sequence[Kind], wake: Wake) -> kopf.OperatorRegistry:
    async def on_deployment(meta: kopf.Meta, **_: Any) -> None:
        wake(meta["namespace"], meta["name"])

    async def on_child(meta: kopf.Meta, **_: Any) -> None:
        if name := meta.labels.get(DEPLOYMENT_LABEL):
            wake(meta["namespace"], name)

    registry = kopf.OperatorRegistry()
    kopf.on.login(registry=registry)(_log_in)
    for kind in (DISAGG_DEPLOYMENT, *children):
        handler: Any = on_deployment if kind == DISAGG_DEPLOYMENT else on_child
        kopf.on.event(kind.api_version, kind.plural, id=kind.plural, registry=registry)(handler)
    return registry


def _settings(children: Sequence[Kind]) -> kopf.OperatorSettings:
    settings = kopf.OperatorSettings()
    settings.posting.enabled = False
    # Scanning needs the right to watch all CRDs and namespaces.
    settings.scanning.disabled = True
    settings.process.ultimate_exiting_timeout = None
    settings.networking.error_backoffs = [RETRY_S] * 5
    settings.networking.connect_timeout = 10
    settings.watching.chunk_size = PAGE_ITEMS
    settings.watching.reconnect_backoff = 1
    for kind in children:
        settings.watching.label_selectors[kind.api_version, kind.plural] = DEPLOYMENT_LABEL
    return settings


async def _log_in(**_: Any) -> kopf.ConnectionInfo:
    """Gives kopf its credentials, and again whenever its token is refused."""
    configuration: Any = await load_configuration()
    header = await configuration.get_api_key_with_prefix("BearerToken")
    return kopf.ConnectionInfo(
        server=configuration.host,
        ca_path=configuration.ssl_ca_cert,
        insecure=not configuration.verify_ssl,
        certificate_path=configuration.cert_file,
        private_key_path=configuration.key_file,
        token=header and header.split()[-1],
    )
