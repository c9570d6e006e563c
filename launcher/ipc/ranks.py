"""The ranks as one model sees them: what it sends is about it alone."""

from functools import partial

from launcher.ipc import messages as m
from launcher.ipc.rank_group import RankGroup
from launcher.tasks.progress import Progress
from launcher.tasks.timeline import Timeline
from server.frontend.engine_client import EngineClient


class Ranks:
    def __init__(self, group: RankGroup, timeline: Timeline) -> None:
        self.group, self.slot = group, len(group.engines)
        self.engine = EngineClient(partial(group.send_to_engine, self.slot))
        self.spawned_at = group.spawned_at
        self.activity, self.describe_stall = group.activity, group.describe_stall
        group.add_model(self.engine, timeline)

    async def call(self, task: m.Task, progress: Progress) -> list[m.Done]:
        """Every rank's answer, in order. At the first failure, the others are told to stop."""
        return await self.group.call(self.slot, task, progress)
