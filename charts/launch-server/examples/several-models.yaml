# Serves two models from one GPU, and loads each on demand. See docs/guides/several-models.md.
model:
  preset: ""
models:
  - {name: chat, path: Qwen/Qwen3-4B}
  - name: reranker
    path: Qwen/Qwen3-Reranker-0.6B
    chat-template: qwen3-reranker
    context-length: 8192
args: [--max-loaded-models, "2"]
