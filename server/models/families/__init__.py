"""One module per `model_type`, each with a `FAMILY`. They import neither torch nor each other."""
