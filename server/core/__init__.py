"""The types and interfaces that every other part of the server shares."""
