"""Turns requests into tokens, and tokens into events. Imports neither HTTP nor torch."""
