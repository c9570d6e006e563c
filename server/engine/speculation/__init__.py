"""Speculative decoding: guess the next tokens cheaply, and check them all in one step."""
