# Serves Qwen3-32B from two pods with one 80 GB GPU each. This needs the LeaderWorkerSet controller.
model:
  preset: qwen3-32b-tp2
nodes: 2
gpus: 1
secret:
  name: launch-server
resources:
  requests: {memory: 80Gi}
  limits: {memory: 80Gi}
