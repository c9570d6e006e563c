"""The handlers of the probes. The gateway calls them itself, so they work before FastAPI loads."""

from server.frontend.lifecycle import StartupReport
from server.http.context import ServerContext
from server.http.errors import ApiError


async def live(context: ServerContext) -> dict[str, str]:
    """Answer 200 unless the engine is dead or hung."""
    return _health(context, context.lifecycle.state != "failed")


async def ready(context: ServerContext) -> dict[str, str]:
    """Answer 200 only when the model is verified and accepts requests."""
    return _health(context, context.lifecycle.state == "ready")


async def health_generate(context: ServerContext) -> dict[str, str]:
    """Answer 200 if every loaded model can generate a token."""
    await ready(context)
    for frontend in context.frontends.by_name.values():
        if frontend.lifecycle.status == "ready" and (model := frontend.lifecycle.current_model):
            await frontend.check_health(model)
    return {"state": context.lifecycle.state}


async def startup(context: ServerContext) -> StartupReport:
    """Report the server's state, and each phase of the start with its times and bytes."""
    return context.lifecycle.report()


def _health(context: ServerContext, is_healthy: bool) -> dict[str, str]:
    state = context.lifecycle.state
    if not is_healthy:
        raise ApiError(503, f"The server's state is {state}.", extra_keys={"state": state})
    return {"state": state}
