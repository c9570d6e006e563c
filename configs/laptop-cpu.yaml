# A small chat model on a laptop, leaving most of the memory to other programs.
model-path: HuggingFaceTB/SmolLM2-135M-Instruct
device: cpu
context-length: 4096
max-total-tokens: 16384
max-running-requests: 8
