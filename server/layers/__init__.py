"""The layers that models are built from. Each declares its parameters, and calls `Kernels`."""
