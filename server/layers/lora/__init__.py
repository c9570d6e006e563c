"""LoRA adapters: the layers that they can target, and the device memory that holds them."""
