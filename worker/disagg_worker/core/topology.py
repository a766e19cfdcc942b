"""How one worker's model is spread over its ranks, and which part is each rank's.

Ranks are numbered stage by stage. Rank 0 leads. The embedding, the head and any drafter lie in the
first stage, so that logits arise where they are sampled.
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
        """The pools that a request may lie in. Without attention data parallelism there is one,
        and every rank holds a part of it."""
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
        """Where there are fewer heads than ranks, neighbouring ranks repeat one."""
        if self.topology.attention_data:
            return range(count)
        share = self.share(count)
        return range(share.start, max(share.stop, share.start + 1))

    def share(self, count: int) -> range:
        """Of anything that all of a stage's ranks divide, such as a dense MLP's width."""
        return _part(count, self.tensor_rank, self.topology.tensor)

    def experts(self, count: int) -> range:
        return _part(count, self.tensor_rank // self._ranks_per_expert, self.topology.expert)

    def expert_share(self, width: int) -> range:
        """Of the width of each of its experts."""
        return _part(width, self.tensor_rank % self._ranks_per_expert, self._ranks_per_expert)

    @property
    def _ranks_per_expert(self) -> int:
        return self.topology.tensor // self.topology.expert


def _part(count: int, index: int, parts: int) -> range:
    return range(count * index // parts, count * (index + 1) // parts)
