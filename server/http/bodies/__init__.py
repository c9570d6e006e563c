"""Validating request bodies and encoding replies, for every protocol."""
