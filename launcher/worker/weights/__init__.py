"""Moves the weights from their files into a rank's memory."""
