"""Limits on grammars. docs/reference/structured-output.md states each, in this order."""

CHARS = 2**20  # of all the distinct ones in a request
SCHEMA_DEPTH = 100  # of JSON objects and arrays
COMPILE_SECONDS = 5
COMPILE_MEMORY_BYTES = 384 * 2**20
MASK_MILLISECONDS = 50  # of CPU time, for each token of a reply
MASK_OVERRUN_SECONDS = 1  # what a run of slower masks may take beyond that
