# Serves SmolLM2-135M without a GPU.
image:
  tag: cpu
model:
  preset: laptop-cpu
gpus: 0
resources:
  requests: {cpu: 500m, memory: 2Gi}
  limits: {memory: 2Gi}
