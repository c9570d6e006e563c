"""One server on several machines. A server on one imports none of this."""
