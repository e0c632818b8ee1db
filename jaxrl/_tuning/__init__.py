"""Hyperparameter search: methods propose rounds, and each round is a sweep."""
