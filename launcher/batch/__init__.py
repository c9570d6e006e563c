"""`launch-server run-batch`, which answers a file of requests. A server never imports this."""
