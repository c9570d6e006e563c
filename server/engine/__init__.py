"""Continuous batching, without torch. To follow one step, read core, scheduler and runner."""
