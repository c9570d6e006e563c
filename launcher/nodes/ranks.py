"""A front's ranks, when there are more on other nodes."""

import itertools
from collections.abc import Callable

from launcher.ipc import messages as m
from launcher.ipc.rank_group import RankGroup
from launcher.ipc.spawn import RankProcess
from launcher.nodes.messages import RankReport

# A lost node breaks the others' collectives. Their errors wait so many seconds: node 0's until the
# missing heartbeats show which node it was, and a follower's until node 0 has said so.
_LEADER_ERROR_DELAY, _FOLLOWER_ERROR_DELAY = 2.0, 3.0


class NodeRanks(RankGroup):
    """Node 0's commands, but for the local ones, reach every rank. A follower's reach its own."""

    pass_on: Callable[[RankReport], None]  # on a follower, to node 0

    def __init__(
        self, processes: list[RankProcess], spawned_at: float, config: m.RankConfig
    ) -> None:
        assert config.node is not None
        super().__init__(processes, spawned_at, config.node.rank * config.local_size)
        self._all, self._is_follower = range(config.tp_size), config.node.rank > 0
        self.stalls: dict[int, str] = {}  # on node 0, what each of the others says of its ranks
        if self._is_follower:
            self._ids = itertools.count(-1, -1)  # the sign tells whose command a rank answers

    def receive_remote(self, message: RankReport) -> None:
        self._receive(message.rank, message.report)

    def describe_stall(self) -> str:
        """Rank 0 falls silent too when it waits for a rank that only another node can see."""
        others = (f"on node {node}, {stall}" for node, stall in sorted(self.stalls.items()))
        return "; ".join([super().describe_stall(), *others])

    def _performers(self, task: m.Task) -> range:
        return self.local if self._is_follower or isinstance(task, m.LocalTask) else self._all

    def _name(self, rank: int) -> str:
        return f"Rank {rank}" + f", on node {rank // len(self.local)}," * (rank not in self.local)

    @property
    def _peer_error_delay(self) -> float:
        return _FOLLOWER_ERROR_DELAY if self._is_follower else _LEADER_ERROR_DELAY

    def _receive(self, rank: int, report: m.FromRank) -> None:
        match report:
            case m.Done(int(id)) | m.Advanced(int(id)) | m.Failed(int(id)) if (
                self._is_follower and id >= 0
            ):
                self.pass_on(RankReport(rank, report))
            case m.Failed(None, expected=False) if self._is_follower:
                self.pass_on(RankReport(rank, report))  # node 0 can tell if a third is to blame
                super()._receive(rank, report)
            case _:
                super()._receive(rank, report)
