"""Continuous batching: scheduler, KV pages, runner, graphs and sampler."""
