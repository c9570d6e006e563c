# Mounts the model from an image, which each node pulls once. See docs/guides/kubernetes.md.
model:
  source: image
  image: {reference: registry.example.com/models/qwen3-8b:v1}
args: [--served-model-name, Qwen/Qwen3-8B]
