"""The host's side of `train` and `sweep`: batches, logs, checkpoints and results."""
