"""What runs once the model is ready. Private: the public API is `launcher.__all__`."""
