"""Runs the loop for a population, on any devices and processes."""
