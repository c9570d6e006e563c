"""A front's connections to its ranks, when there are more ranks on other nodes."""

import itertools
from collections.abc import Callable

from launcher.cluster.messages import RankReport
from launcher.ipc import messages
from launcher.ipc.rank_group import RankGroup
from launcher.ipc.spawn import RankProcess

# A lost node breaks the other nodes' collectives. Those errors are held back for so many seconds:
# on the leader until missing heartbeats show which node it was, and on a follower until the leader
# has said so.
_LEADER_ERROR_DELAY, _FOLLOWER_ERROR_DELAY = 2.0, 3.0


class MultiNodeRankGroup(RankGroup):
    """The leader's tasks reach every rank, unless they are `LocalTask`s. A follower's tasks reach
    only its own ranks."""

    forward_to_leader: Callable[[RankReport], None]  # on a follower

    def __init__(
        self, processes: list[RankProcess], spawned_at: float, config: messages.RankConfig
    ) -> None:
        assert config.node is not None
        super().__init__(processes, spawned_at, config.node.rank * config.local_size)
        self._all_ranks, self._is_follower = range(config.tp_size), config.node.rank > 0
        self.remote_stalls: dict[int, str] = {}  # what each follower says about its ranks
        self._peer_error_delay = _FOLLOWER_ERROR_DELAY if self._is_follower else _LEADER_ERROR_DELAY
        if self._is_follower:
            self._ids = itertools.count(-1, -1)  # The sign tells whose command a rank answers.

    def receive_remote(self, message: RankReport) -> None:
        self._receive(message.rank, message.report)

    def describe_stall(self) -> str:
        """Add the followers' views, since rank 0 also falls silent when it waits for theirs."""
        remote = (f"on node {node}, {stall}" for node, stall in sorted(self.remote_stalls.items()))
        return "; ".join([super().describe_stall(), *remote])

    def _recipients(self, task: messages.Task) -> range:
        is_local = self._is_follower or isinstance(task, messages.LocalTask)
        return self.local if is_local else self._all_ranks

    def _name(self, rank: int) -> str:
        node = rank // len(self.local)
        return f"Rank {rank}" if rank in self.local else f"Rank {rank}, on node {node},"

    def _receive(self, rank: int, report: messages.FromRank) -> None:
        match report:
            case messages.Done(int(id)) | messages.Advanced(int(id)) | messages.Failed(int(id)) if (
                self._is_follower and id >= 0
            ):
                self.forward_to_leader(RankReport(rank, report))
            case messages.Failed(None, expected=False) if self._is_follower:
                # Only the leader can tell whether a third node is to blame.
                self.forward_to_leader(RankReport(rank, report))
                super()._receive(rank, report)
            case _:
                super()._receive(rank, report)
