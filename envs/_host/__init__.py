"""Envs that step in Python, and the other processes that step or draw them."""
