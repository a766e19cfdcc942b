"""Gets a worker's model and drafter, so that all ranks load one commit and each pod asks once.

Rank 0 settles each commit. The first rank of each pod fetches the files, and tells its pod's other
ranks the folders. All of that goes through the rendezvous store.
"""

import json
from contextlib import nullcontext
from functools import partial
from pathlib import Path

from disagg_api import rpc
from disagg_api.errors import DownloadError
from disagg_api.model_files import SERVER_PATIENCE_S, Progress, as_drafter, fetch
from disagg_api.model_files.cache import commit_of
from disagg_api.model_files.folder import is_folder
from disagg_api.model_files.source import COMMIT
from disagg_worker.distributed.interface import RankError, Store
from disagg_worker.kv_transfer.transport.interface import Transport
from disagg_worker.server.pod import Pod
from disagg_worker.server.worker import Worker
from disagg_worker.weight_transfer.receiver import PeerNetwork, PeerSource
from disagg_worker.weight_transfer.sender import Offer

# The commit that the deployment serves, or nothing; and the ready workers that have its files.
_DEPLOYED_KEY = "commit"
_PEERS_KEY = "weight-peers"


async def ask_routers(pod: Pod, worker: Worker, store: Store) -> None:
    """Passes on what routers say of the model: its commit once, and its peers as they change."""
    commit = ""
    if not is_folder(pod.spec.model.name):
        commit = await worker.deployed_commit()
        worker.watch_weight_peers(
            lambda peers: store.publish(_PEERS_KEY, json.dumps(peers).encode())
        )
    store.publish(_DEPLOYED_KEY, commit.encode() if COMMIT.fullmatch(commit) else b"")


class ModelFinder:
    """Made on the event loop, and called on the model's thread."""

    def __init__(
        self, pod: Pod, rank: int, transport: Transport, store: Store, progress: Progress
    ) -> None:
        self._pod, self._rank, self._store, self._progress = pod, rank, store, progress
        self._models = [(pod.spec.model.name, pod.spec.model.revision)]
        if (drafter := pod.engine.speculation).model:
            self._models.append((drafter.model, drafter.revision))
        dialer = rpc.GrpcDialer(pod.token, pod.tls, pod.spec.peer_timeout_s)
        self._network = PeerNetwork(self._peers, dialer.copy, transport)
        self.offers: list[Offer] = []

    def find(self, *, weights: bool) -> list[Path]:
        """Returns the folders of the model and its drafter. Configs must be asked for first."""
        first = self._pod.ranks[0]
        if self._rank != first:
            self._progress(f"waiting for rank {first} to get the model's files")
            return self._folders_of(first, weights=weights)
        settled = self._rank or weights
        if settled:
            commits = list(map(commit_of, self._folders_of(0, weights=False)))
        else:
            commits = [self._store.read(_DEPLOYED_KEY).decode(), ""]
        folders = [self._fetch(n, commits[n], weights) for n in range(len(self._models))]
        if settled and list(map(commit_of, folders)) != commits:
            raise RankError("model.name: the files changed while the worker was starting")
        self._store.publish(_key(first, weights), json.dumps(list(map(str, folders))).encode())
        if weights and not self._rank:
            found = zip(self._models, folders, strict=True)
            self.offers = [Offer.of(*model, at) for model, at in found if not is_folder(model[0])]
        return folders

    def _fetch(self, number: int, commit: str, weights: bool) -> Path:
        name, revision = self._models[number]
        try:
            with as_drafter() if number else nullcontext():
                return fetch(
                    name,
                    revision,
                    weights=weights,
                    progress=self._progress,
                    patience_s=SERVER_PATIENCE_S,
                    commit=commit,
                    peers=partial(PeerSource, self._network, name, revision),
                )
        except DownloadError as error:
            raise RankError(str(error)) from error

    def _folders_of(self, rank: int, *, weights: bool) -> list[Path]:
        return list(map(Path, json.loads(self._store.read(_key(rank, weights)))))

    def _peers(self) -> list[str]:
        return json.loads(self._store.read(_PEERS_KEY)) if _PEERS_KEY in self._store else []


def _key(rank: int, weights: bool) -> str:
    return f"{'weights' if weights else 'configs'}/{rank}"
