# Serves Qwen3-32B from two pods with one 80 GB GPU each. This needs LeaderWorkerSet 0.9 or later.
model:
  preset: qwen3-32b-tp2
nodes: 2
gpus: 1
secret:
  name: launch-server
resources:
  requests: {memory: 80Gi}
  limits: {memory: 80Gi}
