"""Envs that step in Python."""
