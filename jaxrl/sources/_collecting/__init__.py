"""Stepping a batch of envs, and gathering their rollouts."""
