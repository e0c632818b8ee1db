"""Envs that change another."""
