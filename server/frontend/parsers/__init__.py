"""Parses reasoning and tool calls in each family's syntax. Imported only when a chat needs it."""
