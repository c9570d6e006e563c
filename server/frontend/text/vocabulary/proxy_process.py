"""The child of `TokenizerProxy`: loads a vocabulary, and runs the calls that arrive on stdin.

It just exits if the load fails or warns. The front then loads the vocabulary, and tells the user.
"""

import gc
import logging
import os
import pickle
import sys
from pathlib import Path

from server.frontend.text.vocabulary.load import load_vocabulary


class _ExitOnWarning(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        os._exit(1)


def main() -> None:
    gc.disable()  # The load makes many objects, and neither it nor a call makes a cycle.
    logging.root.addHandler(_ExitOnWarning())
    backend, named_tokens = load_vocabulary(Path(sys.argv[1]))
    backend.save(f"/proc/self/fd/{sys.argv[2]}", pretty=False)
    reply: object = named_tokens
    with open(0, "wb") as replies:
        while True:
            replies.write(pickle.dumps(reply))
            replies.flush()
            name, args, keywords = pickle.load(sys.stdin.buffer)  # This raises once the front ends.
            try:
                reply = getattr(backend, name)(*args, **keywords)
            except Exception as error:
                reply = error


if __name__ == "__main__":
    main()
