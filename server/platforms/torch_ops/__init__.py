"""Kernels written in plain torch: the reference for every platform, and its fallback."""
