"""The algorithms, one file each, and their tuned settings."""

from jaxrl.agents.bc import BC
from jaxrl.agents.cql import CQL
from jaxrl.agents.dqn import DQN
from jaxrl.agents.iql import IQL
from jaxrl.agents.ppo import PPO
from jaxrl.agents.pqn import PQN
from jaxrl.agents.presets import Preset, names, preset
from jaxrl.agents.sac import SAC
from jaxrl.agents.td3 import TD3
from jaxrl.agents.td3bc import TD3BC

__all__ = [
    "BC",
    "CQL",
    "DQN",
    "IQL",
    "PPO",
    "PQN",
    "SAC",
    "TD3",
    "TD3BC",
    "Preset",
    "names",
    "preset",
]
