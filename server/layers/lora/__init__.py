"""LoRA adapters: the linear layers that they can target, and the device memory that holds them."""
