"""Reads a model's config files, and checks the options against them."""
