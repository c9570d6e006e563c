"""The phase graph of each operation: its phases, and what each of them waits for.

This is the only place that orders phases. `phases.py` says what each one does, and which of them
a run can skip. A skipped phase counts as finished at once, so a phase lists all that it needs,
even what one of its dependencies needs too. Every node runs the same graphs.
"""

from collections.abc import Mapping

from launcher.tasks.orchestrator import Graph
from launcher.tasks.timeline import Operation

# What the server does once, beside the first model's load. The other graphs may wait for these.
SERVER: Graph = {
    "import": (),  # The ranks do their imports and open their devices.
    "probes": (),  # Bare uvicorn starts to answer the probes.
    "api": ("probes",),  # FastAPI is imported. Handlers follow on first use, or when idle.
    "join": ("import",),  # Several nodes only: the ranks form one process group.
}

_PLAN: Graph = {
    "resolve": (),  # Make the snapshot from the small files and the weight files' headers.
    "download": ("resolve",),  # Fetch whole files, if they cannot be streamed.
    "describe": ("resolve", "download", "import"),  # Pickles only: find each tensor's offset.
}

_FETCH: Graph = {
    **_PLAN,
    "stream": ("resolve",),  # Fetch byte ranges. Nothing waits: the ranks read them as they land.
    "checksums": ("resolve", "download"),
    "prefetch": ("resolve", "download"),  # Read the weights into the page cache.
    "identify": ("resolve", "describe"),  # Several nodes only: sample the weights, to compare them.
}

_LOAD: Graph = {
    **_FETCH,
    "adapters": ("resolve", "describe", "import"),
    # On demand only: size the model, and evict others until it fits. A model that is serving is
    # not evicted until the new model's files can be read.
    "measure": ("resolve", "describe", "import", "join"),
    "first_bytes": ("resolve",),
    "room": ("measure", "download", "first_bytes", "checksums"),
    "allocate": ("resolve", "describe", "import", "room"),  # Make the storage, as placeholders.
    # Several nodes only: wait briefly for the others; compare plans and settle on one pool size.
    "gather": ("allocate", "room"),
    "agree": ("allocate", "room", "join"),
    "capture": ("allocate", "room", "gather", "agree"),  # Warm up, and record the decode graphs.
    "commit": ("allocate", "room", "gather", "download"),  # Put the real weights in the storage.
    "verify": ("capture", "commit", "agree", "adapters", "identify"),
    "nodes": ("verify", "checksums", "stream"),  # Several nodes only: wait until all have finished.
}

# A graph records addresses and not values, so `capture` and `commit` may run in either order.
# A start-up mode is just a set of edges that is added to a load's graph.
MODE_EDGES: Mapping[str, Graph] = {
    "serial": {"prefetch": ("allocate", "room"), "capture": ("commit",)},
    "overlap": {"commit": ("capture",)},
    "stream": {},
}

# Added in place of overlap's edges if some nodes have not come by the end of `gather`.
LATE_NODE_EDGES: Graph = {"capture": ("commit",)}

# Added when other models are loaded. The canary waits for mapped pages on the ranks' loop, where
# it would stall their steps.
SHARED_RANK_EDGES: Graph = {"verify": ("prefetch",)}

# Loading a tokenizer holds the GIL, so a start lets the probes go first. A later load first gives
# the disk and the ranks their work.
_START: Graph = {**_LOAD, "tokenizer": ("resolve", "probes")}
_RELOAD: Graph = {**_LOAD, "tokenizer": ("resolve", "room", "allocate")}

# Nothing in this graph touches the model in the ranks, which goes on serving.
_CHECK_UPDATE: Graph = {
    **_FETCH,
    "tokenizer": ("resolve",),
    "scan": ("resolve", "download", "checksums", "describe"),  # Look for NaN and infinity.
    "scan_tower": ("scan", "stream"),  # The same for the vision tower, if the old one works.
    "nodes": ("scan", "scan_tower", "identify", "stream"),
}

# Writes weights in place, under the graphs that were captured at the load.
_REWRITE: Graph = {
    "download": (),
    "stream": (),
    "commit": ("download",),
    "verify": ("commit",),
    "nodes": ("verify", "stream"),
}

# After a load or an update of a model that takes images, beside FINISH_LOAD. Text is being served,
# and goes on if this fails.
_LOAD_TOWER: Graph = {
    "wait": (),  # Let the first requests go ahead, unless something is waiting for the tower.
    "download": ("wait",),
    "checksums": ("wait", "download"),
    "commit": ("wait", "download", "checksums"),
    "verify": ("commit",),
}

# On the leader, before an update or a release: wait for the requests that are running.
PAUSE: Graph = {"pause": ()}

# These two name no file, so the leader sends their tasks straight to the ranks of every node.
SENT_UPDATE: Graph = {"receive": (), "commit": ("receive",), "verify": ("commit",)}
REPLACE_POOLS: Graph = {"allocate": (), "capture": ("allocate",), "verify": ("capture",)}

# After every load or update, beside FINISH_LOAD. No later operation waits for this one.
PREFIXES: Graph = {"prefixes": ()}  # Restore the most valuable saved prefixes.

DOWNLOAD_ONLY: Graph = {
    "download": (),
    "tower": ("download",),
    "adapters": (),
    "checksums": ("download",),
}

GRAPHS: Mapping[Operation, Graph] = {
    Operation.START: _START,
    Operation.LOAD: _RELOAD,
    Operation.RESUME: _RELOAD,
    Operation.READ_AHEAD: {"resolve": (), "tokenizer": ("resolve",)},
    Operation.PLAN: {**_PLAN, "nodes": ("resolve", "describe")},
    Operation.CHECK_UPDATE: _CHECK_UPDATE,
    Operation.UPDATE: _REWRITE,
    Operation.RESTORE: _REWRITE,
    Operation.LOAD_ADAPTER: {"read": (), "verify": ("read",), "nodes": ("read", "verify")},
    Operation.SLEEP: {"release": ()},
    Operation.UNLOAD: {"release": ()},
    Operation.LOAD_TOWER: _LOAD_TOWER,
    # Copy mapped weights out of their files, or capture the remaining graphs between steps.
    Operation.FINISH_LOAD: {"detach": (), "capture_rest": ()},
}
