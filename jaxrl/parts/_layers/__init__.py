"""Layers and distributions behind the public networks."""
