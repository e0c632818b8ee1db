"""Runs and sweeps, in memory or in folders, merged by config."""
