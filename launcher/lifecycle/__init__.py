"""The server's life: the service, the set of models, each model's states, and eviction."""
