"""The algorithms, one file each, and their tuned settings."""

from jaxrl.agents.ppo import PPO
from jaxrl.agents.presets import Preset, names, preset

__all__ = ["PPO", "Preset", "names", "preset"]
