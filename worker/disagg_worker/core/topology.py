"""Tensor, pipeline, expert and data parallelism (TP, PP, EP, DP), and each rank's shard.

Ranks are numbered stage by stage, and rank 0 leads. The embedding, the LM head and any drafter lie
in the first stage, so that logits arise where they are sampled.
"""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Topology:
    tensor: int = 1
    pipeline: int = 1
    expert: int = 1
    attention_data: bool = False
    sharded_embedding: bool = True

    @property
    def ranks(self) -> int:
        return self.tensor * self.pipeline

    @property
    def dp_size(self) -> int:
        """The number of KV pools. Without DP attention there is one, sharded over all ranks."""
        return self.tensor if self.attention_data else 1

    @property
    def shards(self) -> tuple["Shard", ...]:
        return tuple(Shard(self, rank) for rank in range(self.ranks))

    def shards_of(self, dp_rank: int) -> tuple["Shard", ...]:
        return tuple(shard for shard in self.shards if shard.dp_rank == dp_rank)


@dataclass(frozen=True, slots=True)
class Shard:
    topology: Topology = Topology()
    rank: int = 0

    @property
    def stage(self) -> int:
        return self.rank // self.topology.tensor

    @property
    def tensor_rank(self) -> int:
        return self.rank % self.topology.tensor

    @property
    def dp_rank(self) -> int:
        return self.tensor_rank if self.topology.attention_data else 0

    def layers(self, count: int) -> range:
        return _part(count, self.stage, self.topology.pipeline)

    def heads(self, count: int) -> range:
        """Returns this rank's heads. With fewer heads than ranks, as in GQA, they are
        replicated."""
        if self.topology.attention_data:
            return range(count)
        share = self.share(count)
        return range(share.start, max(share.stop, share.start + 1))

    def share(self, count: int) -> range:
        """Returns this rank's TP slice of a dimension, such as a dense MLP's width."""
        return _part(count, self.tensor_rank, self.topology.tensor)

    def experts(self, count: int) -> range:
        return _part(count, self.tensor_rank // self._ranks_per_expert, self.topology.expert)

    def expert_share(self, width: int) -> range:
        """Returns this rank's slice of each local expert's width."""
        return _part(width, self.tensor_rank % self._ranks_per_expert, self._ranks_per_expert)

    @property
    def _ranks_per_expert(self) -> int:
        return self.topology.tensor // self.topology.expert


def _part(count: int, index: int, parts: int) -> range:
    return range(count * index // parts, count * (index + 1) // parts)
