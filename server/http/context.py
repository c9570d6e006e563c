"""The state of one server, which every route handler gets as its first argument."""

import time
from collections import Counter

from server.frontend.frontends import Frontends
from server.frontend.lifecycle import Lifecycle
from server.http.access_log import RequestTracer
from server.http.options import HttpOptions


class ServerContext:
    def __init__(
        self,
        lifecycle: Lifecycle,
        options: HttpOptions,
        max_sequences: int,
        tracer: RequestTracer | None,
    ) -> None:
        self.lifecycle = lifecycle
        self.options = options
        self.tracer = tracer
        self.frontends = Frontends(
            lifecycle, max_sequences, options.images, options.other_model_names
        )
        self.created_at = int(time.time())
        # The gateway keeps these two counts for /metrics.
        self.responses_by_status = Counter[int]()
        self.requests_awaiting_app = 0
