"""Continuous batching. To follow one step, read core, scheduler and runner."""
