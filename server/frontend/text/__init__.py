"""The tokenizer, the chat template and the detokenizer."""
