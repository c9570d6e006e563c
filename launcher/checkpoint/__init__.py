"""Turns a model path into a snapshot with a load plan, and brings its files to this machine.

Start with `resolve.py`. `sources` finds the files, `formats` and `configs` parse them, `planner`
maps the stored tensors to parameters, and `prefetch` and `streaming` move the bytes.
"""
