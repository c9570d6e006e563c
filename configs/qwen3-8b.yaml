# One GPU of 40 GB or more: 16 GB of weights, and 4.5 GiB of KV for each full context.
model-path: Qwen/Qwen3-8B
device: cuda
dtype: bfloat16
context-length: 32768
max-running-requests: 128
