"""The loop, and the host code that drives it. `jaxrl` exports the public names."""
