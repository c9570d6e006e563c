// Stands in for libcuda.so.1 in `benchmarks.host_cost`. Every call succeeds and does nothing.

int cuInit(void) { return 0; }
int cuDeviceGet(void) { return 0; }
int cuDevicePrimaryCtxRetain(void) { return 0; }
int cuModuleLoadData(void) { return 0; }
int cuModuleGetFunction(void) { return 0; }
int cuFuncSetAttribute(void) { return 0; }
int cuLaunchKernelEx(void) { return 0; }
