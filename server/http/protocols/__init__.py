"""The route handlers. Each protocol's file has its request, its reply and its handlers.

`openai`, `conversation`, `blocks` and `pooling` hold what two protocols share.
"""
