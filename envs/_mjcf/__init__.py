"""A robot from its MJCF file."""
