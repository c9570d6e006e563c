"""Quantization methods: what each one stores, how that is sharded, and how it is multiplied."""
