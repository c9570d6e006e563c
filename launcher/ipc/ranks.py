"""One model's view of the ranks. Every message that it sends is addressed to that model."""

from functools import partial

from launcher.ipc.messages import Done, Task
from launcher.ipc.rank_group import RankGroup
from launcher.tasks.progress import Progress
from launcher.tasks.timeline import Timeline
from server.frontend.engine_client import EngineClient


class ModelRanks:
    def __init__(self, group: RankGroup, timeline: Timeline) -> None:
        self.group, self.timeline, self.model_index = group, timeline, len(group.engines)
        self.engine = EngineClient(partial(group.send_to_engine, self.model_index))
        group.add_model(self.engine, timeline)

    async def call(self, task: Task, progress: Progress) -> list[Done]:
        return await self.group.call(self.model_index, task, progress)
