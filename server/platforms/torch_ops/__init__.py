"""Kernels in plain torch. They are the reference for every platform, and its fallback."""
