"""The file formats of weights: which files hold them, and where each tensor is in its file."""
