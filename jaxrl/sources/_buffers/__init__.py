"""The replay buffer, and the ways to sample it."""
