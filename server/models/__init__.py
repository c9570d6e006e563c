"""The model families: the parameters that each one stores, and its forward pass."""
