"""The protocols that every other layer builds on. `jaxrl` exports the public names."""
