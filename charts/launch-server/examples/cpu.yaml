# Serves SmolLM2-135M without a GPU.
image:
  tag: cpu-slim # use cpu for several ranks or nodes
model:
  preset: laptop-cpu
gpus: 0
resources:
  requests: {cpu: 500m, memory: 2Gi}
  limits: {memory: 2Gi}
