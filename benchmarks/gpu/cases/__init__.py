"""The kernels that the `kernels` and `sweep` steps time. Each module here lists `BENCHMARKS`."""
