"""The `launch-server` command."""

import gc
import os
import signal
import sys
from contextlib import suppress
from typing import NoReturn

from launcher.boot import run
from launcher.host import process_start
from launcher.settings.parse import parse
from launcher.signals import STOP_SIGNALS, Signalled, raise_signalled
from server.errors import UsageError


def main() -> NoReturn:
    # PID 1 ignores a signal that has no handler. The service installs its own once it can drain.
    for number in STOP_SIGNALS:
        signal.signal(number, raise_signalled)
    gc.set_threshold(200_000)  # Imports make many objects and no garbage.
    # pydantic would look for plugins in the metadata of every installed package.
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "__all__")
    try:
        settings = parse(sys.argv[1:], os.environ)
    except UsageError as error:
        print(f"launch-server: {error}", file=sys.stderr)
        _exit(2)
    except Signalled:
        _exit(1)  # The command may have been a job, which has not been done.
    try:
        run(settings, origin=process_start())
    except (Signalled, BrokenPipeError):
        pass  # A server was asked to stop, or the reader of --dry-run's output closed the pipe.
    except Exception as error:
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)  # A signal must not change the exit status now.
        from launcher.logs import log_failure

        log_failure(error, settings.log_level, settings.log_format)
        _exit(2 if isinstance(error, UsageError) else 1)
    _exit(0)


def _exit(status: int) -> NoReturn:
    """Exit at once: a normal exit could wait for a thread that is stuck in a read."""
    with suppress(BrokenPipeError):
        sys.stdout.flush()
    os._exit(status)
