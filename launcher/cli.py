"""The `launch-server` command."""

import gc
import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib import import_module
from typing import NoReturn

from launcher.boot import run
from launcher.host import process_start
from launcher.settings.fields import Settings
from launcher.settings.parse import parse
from launcher.signals import STOP_SIGNALS, Signalled, raise_signalled, signals_deferred
from server.errors import UsageError

# The module of each command other than serving, by the first word on the line.
_COMMANDS = {"run-batch": "launcher.batch.command"}


def main() -> NoReturn:
    # PID 1 ignores a signal that has no handler. The service installs its own once it can drain.
    for number in STOP_SIGNALS:
        signal.signal(number, raise_signalled)
    gc.set_threshold(200_000)  # Imports make many objects and no garbage.
    # pydantic would look for plugins in the metadata of every installed package.
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "__all__")
    try:
        command, argv = _choose_command(sys.argv[1:])
        settings = parse(argv, os.environ)
    except UsageError as error:
        print(f"launch-server: {error}", file=sys.stderr)
        _exit(2)
    except Signalled:
        _exit(1)  # The command may have been a job, which has not been done.
    try:
        command(settings)
    except (Signalled, BrokenPipeError):
        pass  # A server was asked to stop, or the reader of --dry-run's output closed the pipe.
    except Exception as error:
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)  # A signal must not change the exit status now.
        from launcher.logs import log_failure

        log_failure(error, settings.log_level, settings.log_format)
        _exit(2 if isinstance(error, UsageError) else 1)
    _exit(0)


def _choose_command(argv: list[str]) -> tuple[Callable[[Settings], None], list[str]]:
    """Return the function to run, and the words that give its settings."""
    if not argv or argv[0] not in _COMMANDS:
        return partial(run, origin=process_start()), argv
    with signals_deferred():
        module = import_module(_COMMANDS[argv[0]])
    command, settings_argv = module.take_flags(argv[1:])
    return command, settings_argv


def _exit(status: int) -> NoReturn:
    """Exit at once: a normal exit could wait for a thread that is stuck in a read."""
    with suppress(BrokenPipeError):
        sys.stdout.flush()
    os._exit(status)
