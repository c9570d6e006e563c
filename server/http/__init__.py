"""The HTTP server. It never imports torch.

A request passes from `connections` to the `gateway`, which answers probes and checks keys, and
then to the FastAPI `app`. Both look it up in the table in `routes`, which names its handler in
`protocols`. `launcher.Engine` calls the same handlers through `local`.
"""
