"""Probes, start-up state and metrics: no key, no access log, and no wait for FastAPI."""

from collections import Counter
from collections.abc import Awaitable, Callable

from server.frontend.frontends import Frontends
from server.frontend.lifecycle import Lifecycle
from server.http.asgi import Exchange
from server.http.errors import ApiError
from server.http.options import HttpOptions


class HttpCounts:
    """The gateway's part of /metrics."""

    def __init__(self) -> None:
        self.responses: Counter[int] = Counter()  # by status
        self.awaiting_app = 0  # requests that came before their routes were loaded


class Probes:
    def __init__(
        self, lifecycle: Lifecycle, options: HttpOptions, frontends: Frontends, counts: HttpCounts
    ) -> None:
        self._lifecycle = lifecycle
        self._options = options
        self._frontends = frontends
        self._counts = counts
        self.routes: dict[str, Callable[[Exchange], Awaitable[None]]] = {
            "/livez": self._live,
            "/readyz": self._ready,
            "/ready": self._ready,
            "/health": self._ready,
            "/health_generate": self._generating,
            "/startup": self._startup,
            "/metrics": self._metrics,
        }

    async def answer(self, exchange: Exchange) -> None:
        if exchange.scope["method"] not in ("GET", "HEAD"):
            error = ApiError(405, "Method Not Allowed")
            error.headers["allow"] = "GET, HEAD"
            raise error
        await self.routes[exchange.scope["path"]](exchange)

    async def _live(self, exchange: Exchange) -> None:
        """200 unless the engine is dead or hung."""
        await self._respond_health(exchange, self._lifecycle.state != "failed")

    async def _ready(self, exchange: Exchange) -> None:
        """200 only when the model is verified and taking work."""
        await self._respond_health(exchange, self._lifecycle.state == "ready")

    async def _generating(self, exchange: Exchange) -> None:
        """200 if each model that is loaded can generate a token."""
        if self._lifecycle.state != "ready":
            await self._respond_health(exchange, False)
            return
        for frontend in self._frontends.by_name.values():
            if frontend.lifecycle.status == "ready" and (model := frontend.lifecycle.current_model):
                await frontend.check_health(model)
        await self._respond_health(exchange, True)

    async def _startup(self, exchange: Exchange) -> None:
        """The state, and each phase of the start with its times and bytes."""
        await exchange.respond_json(200, self._lifecycle.report())

    async def _metrics(self, exchange: Exchange) -> None:
        """Prometheus metrics."""
        from server.http import metrics  # prometheus_client stays off the start-up path.

        page = metrics.render(self._lifecycle, self._options, self._frontends, self._counts)
        await exchange.respond(200, page, {"content-type": metrics.CONTENT_TYPE})

    async def _respond_health(self, exchange: Exchange, healthy: bool) -> None:
        state = self._lifecycle.state
        if healthy:
            await exchange.respond_json(200, {"state": state})
        else:
            error = ApiError(503, f"The server's state is {state}.")
            body = {"state": state, "error": error.reply.error}
            await exchange.respond_json(503, body, error.headers)
