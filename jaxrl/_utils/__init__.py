"""Errors, files and other helpers that know nothing of reinforcement learning."""
