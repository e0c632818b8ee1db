"""The formats of data sets, and the layouts that other tools write."""
