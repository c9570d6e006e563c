"""Runs phases concurrently, and records and displays their timeline."""
