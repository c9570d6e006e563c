# Gives the fastest start, by keeping the weights and the compiled kernels on ReadWriteMany volumes.
model:
  source: volume
cache:
  type: volume
