"""The limits on one request. The manual lists each of them, in this order."""

from server.frontend.errors import InvalidRequestError

# The body
BODY_BYTES = 64 * 2**20
JSON_VALUES = 2**21
JSON_OBJECTS = 2**18  # strings, keys, arrays and objects, which cost far more than numbers

# Single keys
BATCH_SIZE = 1024
SAMPLES = 128  # `n`
TOP_LOGPROBS = 128
STOP_STRINGS = 32
STOP_STRING_CHARS = 1024
STOP_TOKEN_IDS = 1024
LOGIT_BIASES = 4096
MESSAGES = 16384
RID_CHARS = 256

# One chat
TOOLS = 1024
TOOL_NAME_CHARS = 256
JSON_DEPTH = 64  # of a tool's parameters, or a call's arguments
ARGUMENT_VALUES = 2**19  # commas and opening brackets in arguments sent as JSON text
SPELLED_TOKENS = 2**16  # special tokens written out in messages, which are escaped to stay text

# One text. The tokenizer needs about 100 bytes of memory for each byte, and 250 for each token.
TEXT_BYTES = 4 * 2**20
TEXT_TOKENS = 2**20
DETOKENIZED_BYTES = 16 * 2**20

# One rendering of the chat template
TEMPLATE_CHARS = 16 * 2**20
TEMPLATE_SECONDS = 5
TEMPLATE_MEMORY_BYTES = 384 * 2**20

# One image
IMAGE_BYTES = 20 * 2**20
IMAGE_PIXELS = 2**26
IMAGE_ASPECT_RATIO = 200  # as in Qwen's processor
FETCH_REDIRECTS = 5

# All of a request's images
FETCH_SECONDS = 30
DECODED_PIXELS = 2**29
RESIZED_PIXELS = 2**28  # A context of 262,144 tokens holds this many.
HELD_PIXELS = 2**29  # over all unfinished requests; a request past it waits

# Totals over all of a request's sequences: each prompt counts `n` times
PROMPT_TOKENS = 2**24
OUTPUT_TOKENS = 2**24
OUTPUT_BYTES = 2**28
LOGPROBS = 2**23
SAMPLING_ENTRIES = 2**21  # logit biases, stop token ids, and the characters of stop strings


def check(amount: int, limit: int, what: str, param: str | None, remedy: str = "Split it") -> None:
    if amount > limit:
        raise InvalidRequestError(
            param, f"The request comes to more than the limit of {limit:,} {what}. {remedy}."
        )
