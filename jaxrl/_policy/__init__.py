"""A trained policy: calling it, its file, and its exports."""
