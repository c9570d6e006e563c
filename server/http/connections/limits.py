"""Limits that apply before the key is checked, in the order of docs/reference/limits.md."""

HEAD_BYTES = 32 * 2**10  # the request line and the headers
HEADER_LINES = 256
PIPELINED_REQUESTS = 64
RECEIVE_SECONDS = 30  # for the whole head, and for each further `RECEIVE_BYTES` of a body
RECEIVE_BYTES = 32 * 2**10
# A load balancer must be the one to close an idle connection, or it sends a request into a
# closing one. Most wait 60 s; Google's waits 600 s.
IDLE_SECONDS = 620
SPARE_CONNECTIONS = 4096  # beyond one for each sequence that the server may hold
PARTIAL_BODY_BYTES = 2**28  # over all the bodies that are still arriving
