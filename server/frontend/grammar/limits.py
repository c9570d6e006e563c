"""The limits on grammars. The manual lists each of them, in this order."""

CHARS = 2**20  # the total for a request's distinct grammars
SCHEMA_DEPTH = 100  # of JSON objects and arrays
COMPILE_SECONDS = 5  # of user CPU time, so that other work cannot make a grammar fail
COMPILE_MEMORY_BYTES = 384 * 2**20
MASK_MILLISECONDS = 50  # of CPU time, for each token of a reply
MASK_OVERRUN_SECONDS = 1  # the total time by which consecutive masks may exceed that limit
