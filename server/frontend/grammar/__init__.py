"""Structured output: compiles a constraint, and computes the tokens that it allows at each step."""
