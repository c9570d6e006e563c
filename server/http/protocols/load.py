"""SGLang's reports of a server's load. Routers balance by them, and trainers wait for zero."""

from msgspec import Struct

from server.http.context import ServerContext


class Load(Struct):
    num_reqs: int  # running or waiting
    num_waiting_reqs: int
    num_tokens: int
    dp_rank: int = 0


class DetailedLoad(Struct):
    num_running_reqs: int
    num_waiting_reqs: int
    num_total_tokens: int
    dp_rank: int = 0


class LoadList(Struct):
    loads: list[DetailedLoad]


async def get_load(context: ServerContext) -> list[Load]:
    """Count the unfinished sequences of all models, and their tokens."""
    running, waiting, tokens = _count(context)
    return [Load(running + waiting, waiting, tokens)]


async def list_loads(context: ServerContext) -> LoadList:
    """Return the counts of /get_load in the shape of SGLang's newer route."""
    return LoadList([DetailedLoad(*_count(context))])


def _count(context: ServerContext) -> tuple[int, int, int]:
    running = unfinished = tokens = 0
    for frontend in context.frontends.by_name.values():
        unfinished += frontend.admission.sequences
        # The engine's count is from its last step, so it may still include aborted sequences.
        running += min(frontend.lifecycle.engine.stats.running, frontend.admission.sequences)
        tokens += frontend.count_unfinished_tokens()
    return running, unfinished - running, tokens
