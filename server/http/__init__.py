"""Routes, schemas, probes and metrics. Never imports torch."""
