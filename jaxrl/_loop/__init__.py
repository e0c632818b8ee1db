"""The pure training loop of one run, which knows nothing of devices, files or the host."""
