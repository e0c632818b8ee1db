"""Opens what was stored. Beside the command line, only this layer looks up agents and envs."""
