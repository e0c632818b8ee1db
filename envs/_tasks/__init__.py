"""Small tasks, each for one family of methods."""
