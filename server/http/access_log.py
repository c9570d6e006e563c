"""The access log. The gateway makes a record for each request, and logs it after the reply."""

import json
import logging
import os
import re
import time
from collections.abc import Sequence

from server.frontend.sequence import SequenceState
from server.http.asgi import Scope, header
from server.http.errors import ApiError

logger = logging.getLogger(__name__)

_CLIENT_CLOSED = 499  # nginx's status for a client that disconnected before the reply
_SAFE_ID = re.compile(rb"[\w.:/+=@-]{1,128}")  # safe in a header, and as one word of a log line
_QUOTATION = re.compile(r"""(: |\n|[ (\[]["'`]).*""", re.DOTALL)
_CAUSE_CHARS = 300


class RequestRecord:
    """What the log will say about one request. The ASGI scope holds it under `record`."""

    def __init__(self, scope: Scope) -> None:
        client_id = header(scope, b"x-request-id")
        self.id = client_id.decode() if _SAFE_ID.fullmatch(client_id) else os.urandom(16).hex()
        self.status = _CLIENT_CLOSED
        self._token_counts = ""
        self._cause = ""
        self._started = time.monotonic()

    def note_tokens(self, sequences: Sequence[SequenceState]) -> None:
        prompt = sum(len(sequence.prompt) for sequence in sequences if sequence.sample_index == 0)
        completion = sum(sequence.completion_tokens for sequence in sequences)
        self._token_counts = f" prompt_tokens={prompt} completion_tokens={completion}"

    def note_error(self, error: ApiError) -> None:
        """Keep the message up to its first colon, quote or newline. User text may follow one."""
        param = error.reply.error.param
        cause = _QUOTATION.sub("", str(error).removeprefix(f"{param}: "))
        self._cause = (f"{param}: {cause}" if param else cause)[:_CAUSE_CHARS]

    def log(self, scope: Scope) -> None:
        details = f"id={self.id}{self._token_counts}"
        if self._cause:
            details += f" cause={json.dumps(self._cause)}"
        logger.info(
            '%s "%s %s" %d %.0f ms %s',
            scope["client"][0] if scope["client"] else "-",
            scope["method"],
            scope["raw_path"].decode("ascii"),  # The decoded path could contain a newline.
            self.status,
            (time.monotonic() - self._started) * 1e3,
            details,
        )
