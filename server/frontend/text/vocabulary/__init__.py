"""Rebuilds a tokenizer so that it gives transformers' token ids, without importing transformers."""
