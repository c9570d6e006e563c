"""An inference server for Llama and Qwen models with a fast, verified cold start."""

__version__ = "0.1.0"
