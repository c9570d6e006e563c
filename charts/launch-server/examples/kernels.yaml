# Serves a model that is not a preset. A Job compiles its kernels, for A100, L4, L40S and H100.
model:
  preset: ""
  path: Qwen/Qwen3-4B
cache:
  type: volume
  compileFor: [80, 89, 90]
