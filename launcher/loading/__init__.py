"""The phases of each operation on a model, and the order in which they run."""
