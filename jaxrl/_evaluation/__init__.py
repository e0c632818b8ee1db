"""Plays episodes with a policy: to evaluate it, to collect data, or to watch."""
