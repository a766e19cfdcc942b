"""One container's life: start, probe, stop and restart, with the status that a kubelet reports."""

import asyncio
import signal
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path

from e2e.harness.access import API_PORT, Access
from e2e.harness.api import Api, ApiError, Object, now
from e2e.harness.node import names, volumes
from e2e.harness.node.environment import ContainerConfigError, environment, expand
from e2e.harness.node.probes import Prober
from e2e.harness.node.sandbox import IMAGE_ENTRYPOINT, IMAGE_USER, Mount, Process, Sandbox, as_image

SYNC_PERIOD_S = 1
MAX_BACKOFF_S = 300
MAX_MESSAGE_BYTES = 4096
MAX_LOG_TAIL_BYTES = 2048


@dataclass(frozen=True)
class PodContext:
    """What the containers of a pod share."""

    api: Api
    access: Access
    bwrap: Path
    pod: Object
    folder: Path
    status_changed: asyncio.Event
    deleted: asyncio.Event
    record_event: Callable[[str, str], Awaitable[None]]


class Container:
    def __init__(self, context: PodContext, spec: Object) -> None:
        self._context = context
        self._spec = spec
        self._name = spec["name"]
        self._log = context.folder / f"{self._name}.log"
        self._termination_log = context.folder / f"{self._name}.termination"
        self.status: Object = {
            "name": self._name,
            "image": spec["image"],
            "imageID": "",
            "ready": False,
            "started": False,
            "restartCount": 0,
            "state": {"waiting": {"reason": "ContainerCreating"}},
        }

    def pretend(self) -> None:
        self._report(state={"running": {"startedAt": now()}}, started=True, ready=True)

    async def run(self) -> None:
        """Runs the container again and again, until its pod is deleted."""
        restarts = 0
        while sandbox := await self._prepare():
            ended = {"terminated": await self._run_once(sandbox, restarts)}
            self._report(state=ended, ready=False, started=False)
            if await self._deleted_within(SYNC_PERIOD_S):
                return
            self.status["lastState"] = ended
            if restarts:
                backoff_s = min(5 << restarts, MAX_BACKOFF_S)
                self._report_waiting("CrashLoopBackOff", f"back-off {backoff_s}s")
                await self._deleted_within(backoff_s)
            restarts += 1

    def _report(self, **fields: object) -> None:
        if self.status | fields != self.status:
            self.status |= fields
            self._context.status_changed.set()

    def _report_waiting(self, reason: str, message: str) -> None:
        self._report(state={"waiting": {"reason": reason, "message": message}})

    async def _deleted_within(self, timeout_s: float) -> bool:
        try:
            return await asyncio.wait_for(self._context.deleted.wait(), timeout_s)
        except TimeoutError:
            return False

    async def _prepare(self) -> Sandbox | None:
        while not self._context.deleted.is_set():
            try:
                return await self._sandbox()
            except (ContainerConfigError, ApiError) as error:
                self._report_waiting("CreateContainerConfigError", str(error))
                await self._deleted_within(SYNC_PERIOD_S)
        return None

    async def _sandbox(self) -> Sandbox:
        context, pod = self._context, self._context.pod
        security = pod["spec"].get("securityContext", {}) | self._spec.get("securityContext", {})
        user = security.get("runAsUser", IMAGE_USER)
        if user == 0 and security.get("runAsNonRoot"):
            raise ContainerConfigError("container's runAsUser breaks non-root policy")
        mounts = await volumes.mounts(context.api, pod, self._spec, context.folder / "volumes")
        self._termination_log.write_bytes(b"")
        mounts.append(Mount(self._termination_log, self._spec["terminationMessagePath"], True))
        mounts.append(Mount(names.hosts_file(context.access.folder), "/etc/hosts", False))
        api_service = {
            "KUBERNETES_SERVICE_HOST": context.access.host,
            "KUBERNETES_SERVICE_PORT": str(API_PORT),
        }
        variables = api_service | await environment(context.api, pod, self._spec)
        return Sandbox(
            bwrap=context.bwrap,
            hostname=pod["metadata"]["name"][:63],
            user=user,
            # A runtime gives the group 0 to a user that the image does not know.
            group=security.get("runAsGroup", IMAGE_USER if user == IMAGE_USER else 0),
            read_only_root=security.get("readOnlyRootFilesystem", False),
            mounts=mounts,
            environment=as_image(self._spec["image"], variables),
            log=self._log,
        )

    def _command(self, sandbox: Sandbox) -> list[str]:
        words = [*self._spec.get("command", IMAGE_ENTRYPOINT), *self._spec.get("args", [])]
        # Pods share the host's network, where "all of my addresses" must mean the pod's own.
        pod_ip = self._context.pod["status"]["podIP"]
        return [expand(word, sandbox.environment).replace("0.0.0.0", pod_ip) for word in words]

    async def _run_once(self, sandbox: Sandbox, restarts: int) -> Object:
        process, started_at = await sandbox.start(self._command(sandbox)), now()
        self._report(state={"running": {"startedAt": started_at}}, restartCount=restarts)
        prober = Prober(self._spec, self._context.pod["status"]["podIP"], sandbox)
        try:
            async with asyncio.TaskGroup() as group:
                helpers = [
                    group.create_task(self._probe(process, prober)),
                    group.create_task(self._stop_when_deleted(process, prober)),
                ]
                exit_code = await process.wrapper.wait()
                for helper in helpers:
                    helper.cancel()
        finally:
            process.signal(signal.SIGKILL)
        return {
            "exitCode": exit_code,
            "reason": "Error" if exit_code else "Completed",
            "message": self._termination_message(exit_code),
            "startedAt": started_at,
            "finishedAt": now(),
        }

    def _termination_message(self, exit_code: int) -> str:
        message = self._termination_log.read_bytes()[-MAX_MESSAGE_BYTES:]
        use_log = self._spec["terminationMessagePolicy"] == "FallbackToLogsOnError"
        if exit_code and use_log and not message:
            message = self._log.read_bytes()[-MAX_LOG_TAIL_BYTES:]
        return message.decode(errors="replace")

    async def _probe(self, process: Process, prober: Prober) -> None:
        started_at_s = asyncio.get_running_loop().time()
        startup = self._spec.get("startupProbe")
        if startup and not await anext(prober.verdicts(startup, started_at_s)):
            await self._stop_unhealthy(process, prober, "startup")
            return
        self._report(started=True, ready="readinessProbe" not in self._spec)
        async with asyncio.TaskGroup() as group:
            if readiness := self._spec.get("readinessProbe"):
                group.create_task(self._follow_readiness(prober, readiness, started_at_s))
            if liveness := self._spec.get("livenessProbe"):
                async for alive in prober.verdicts(liveness, started_at_s):
                    if not alive and not self._context.deleted.is_set():
                        await self._stop_unhealthy(process, prober, "liveness")

    async def _follow_readiness(self, prober: Prober, probe: Object, started_at_s: float) -> None:
        async for ready in prober.verdicts(probe, started_at_s):
            self._report(ready=ready)

    async def _stop_unhealthy(self, process: Process, prober: Prober, kind: str) -> None:
        message = f"Container {self._name} failed {kind} probe, will be restarted"
        await self._context.record_event("Killing", message)
        grace_s = self._spec[f"{kind}Probe"].get("terminationGracePeriodSeconds")
        pod_grace_s = self._context.pod["spec"]["terminationGracePeriodSeconds"]
        await self._stop(process, prober, grace_s or pod_grace_s)

    async def _stop_when_deleted(self, process: Process, prober: Prober) -> None:
        await self._context.deleted.wait()
        grace_s = self._context.pod["metadata"]["deletionGracePeriodSeconds"]
        await self._stop(process, prober, grace_s)

    async def _stop(self, process: Process, prober: Prober, grace_s: float) -> None:
        try:
            async with asyncio.timeout(grace_s):
                if hook := self._spec.get("lifecycle", {}).get("preStop"):
                    await prober.succeeds(hook, grace_s)
                is_shared = self._context.pod["spec"].get("shareProcessNamespace", False)
                process.terminate(is_pid_1=not is_shared)
                await process.wrapper.wait()
        except TimeoutError:
            process.signal(signal.SIGKILL)
