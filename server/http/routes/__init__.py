"""The routes behind the gateway, one module for each API."""
