"""Agents, envs and their settings as JSON and as labels."""
