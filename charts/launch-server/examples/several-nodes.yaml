# Qwen3-32B over two pods with one GPU of 80 GB each. Needs the LeaderWorkerSet controller.
model:
  preset: qwen3-32b-tp2
nodes: 2
gpus: 1
secret:
  name: launch-server
resources:
  requests: {memory: 80Gi}
  limits: {memory: 80Gi}
