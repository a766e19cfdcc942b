"""The networks that a rank's KV and collectives really use, and whether one is a slow fallback."""

from collections.abc import Collection, Iterable

from disagg_api.v1 import worker_pb2 as pb
from disagg_worker.kv_transfer.transport.interface import Transport
from disagg_worker.server.pod import Pod
from disagg_worker.server.startup import LoadedRank
from disagg_worker.utils import rdma

_NCCL_OVER_TCP = "NET/Socket"


class NetworkReport:
    def __init__(self, pod: Pod, transport: Transport, own: LoadedRank) -> None:
        self._transport = transport
        self._peers = own.peers
        self._chose_tcp = pod.engine.transport == "tcp"
        self._ports, self._is_usable = rdma.active_ports(), rdma.is_usable()

    def now(self) -> pb.Network:
        kv, collectives = self._transport.routes.names, self._peers.routes() if self._peers else ()
        fallback = fallback_of(
            () if self._chose_tcp else kv, collectives, self._ports, is_usable=self._is_usable
        )
        return pb.Network(
            kv=sorted(kv), collectives=sorted(collectives), rdma=self._ports, fallback=fallback
        )


def fallback_of(
    kv: Collection[str], collectives: Collection[str], ports: Collection[str], *, is_usable: bool
) -> str:
    """Says what goes over TCP beside those RDMA ports and how to mend it, or returns ""."""
    slow, fixes = [], []
    has_efa = any(port.startswith(("efa", "rdmap")) for port in ports)
    if _NCCL_OVER_TCP in collectives:
        slow.append(f"NCCL uses {_NCCL_OVER_TCP}")
        fixes.append("use the cuda-efa image" if has_efa else "see why with NCCL_DEBUG=INFO")
    if over_tcp := sorted(name for name in kv if name.startswith("tcp/")):
        slow.append(f"KV moves over {', '.join(over_tcp)}")
        fixes.append("check that both workers have RDMA, the CUDA image's UCX, and no UCX_TLS")
    if not (slow and ports):
        return ""
    if not is_usable:
        fixes = [f"the pod has no {rdma.VERBS}, so request the RDMA device plugin's resource"]
    return f"{' and '.join(slow)}, though the node has RDMA ({min(ports)}); {'; '.join(fixes)}"


def merged(ranks: Iterable[pb.Network]) -> pb.Network:
    """Sums up a worker's ranks, in order. Only some of them have a peer on another node."""
    networks = list(ranks)
    fallbacks = (f"rank {n}: {each.fallback}" for n, each in enumerate(networks) if each.fallback)
    return pb.Network(
        kv=sorted({name for each in networks for name in each.kv}),
        collectives=sorted({name for each in networks for name in each.collectives}),
        rdma=sorted({name for each in networks for name in each.rdma}),
        fallback=next(fallbacks, ""),
    )
