"""Accepts TCP connections, limits the resources that each may hold, and closes them."""
