"""The algorithms, one file each, and their tuned settings."""

from jaxrl.agents.dqn import DQN
from jaxrl.agents.ppo import PPO
from jaxrl.agents.pqn import PQN
from jaxrl.agents.presets import Preset, names, preset
from jaxrl.agents.sac import SAC
from jaxrl.agents.td3 import TD3

__all__ = ["DQN", "PPO", "PQN", "SAC", "TD3", "Preset", "names", "preset"]
