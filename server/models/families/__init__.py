"""One module per `model_type`, each with a `FAMILY`. None imports torch or another family."""
