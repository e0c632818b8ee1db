"""A run's folder on disk. This layer knows arrays and JSON, and nothing of training."""
