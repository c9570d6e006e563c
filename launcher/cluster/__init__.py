"""How the nodes of a server work together. On one node, only `interface` is imported."""
