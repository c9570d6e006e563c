"""Turns a request's images into the engine's inputs. Only a request with an image loads this."""
