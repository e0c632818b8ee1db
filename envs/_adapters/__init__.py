"""Adapters for the envs of other JAX packages."""
