"""The rank: a process that owns one device, and loads and runs models on it."""
