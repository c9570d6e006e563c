# The fastest start: the weights and the compiled kernels wait on ReadWriteMany volumes.
model:
  source: volume
cache:
  type: volume
