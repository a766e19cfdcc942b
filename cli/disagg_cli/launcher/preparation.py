"""Gets a model's files before any process starts."""

import logging
from pathlib import Path

from disagg_api import model_files
from disagg_api.spec import Spec, merged
from disagg_cli.launcher.devices import GpuAssignment
from disagg_cli.preflight import check_chat_settings, describe_fit, roles_in_use
from disagg_router.text.chat_template import given_source
from disagg_worker.utils.resources import memory_bytes_of

log = logging.getLogger(__name__)


def fetch_if_it_fits(spec: Spec) -> Path:
    """Downloads the model, config first, so that no one waits for weights that cannot run."""
    name, revision = spec.model.name, spec.model.revision
    log.info("looking for %r", name)
    config = model_files.fetch(name, revision, weights=False, progress=log.info)
    check_chat_settings(spec, config)
    for role in roles_in_use(spec):
        memory_bytes = memory_bytes_of(spec.device_for(role))
        for line in describe_fit(
            spec, role, config, memory_bytes, GpuAssignment(spec).neighbours(role)
        ):
            log.info("%s", line)
    return model_files.fetch(name, revision, weights=True, progress=log.info)


def pinned(spec: Spec, folder: Path) -> Spec:
    """Points the spec at local folders, so a restart needs no hub and gets the same weights."""
    pins: dict[str, object] = {
        "model": {"name": str(folder.absolute()), "revision": None, "servedName": spec.served_name}
    }
    if template := spec.router.chat_template:
        pins["router"] = {"chatTemplate": given_source(template)}
    for role in roles_in_use(spec):
        speculation = spec.engine_for(role).speculation
        if speculation.model is not None:
            drafter = model_files.fetch_drafter(
                speculation.model, speculation.revision, weights=True, progress=log.info
            )
            source = {"model": str(drafter.absolute()), "revision": None}
            pins[role] = {"engine": {"speculation": source}}
    return Spec.model_validate(merged(spec.as_written(), pins))
