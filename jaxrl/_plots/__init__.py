"""Draws figures from `Traces`, which results and stored folders both give."""
