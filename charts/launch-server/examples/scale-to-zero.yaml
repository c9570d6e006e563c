# Scales to zero, and keeps the weights, the kernels and the prefix cache on each node for the next pod.
# The folder must exist on the nodes. See docs/guides/scale-to-zero.md.
autoscaling:
  mode: to-zero
nodeCache:
  path: /var/lib/launch-server
cache:
  type: node
prefixCache:
  type: node
