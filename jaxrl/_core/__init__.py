"""The protocols that every other layer builds on. `jaxrl` exports the public names."""

from jaxrl._core.agent import Agent, Mean
from jaxrl._core.clock import Clock
from jaxrl._core.env import Env, NoEnv
from jaxrl._core.host_env import HostEnv
from jaxrl._core.source import Phases, Source
from jaxrl._core.spaces import Box, Discrete, MultiDiscrete, Space, is_space, map_spaces
from jaxrl._core.spec import Spec
from jaxrl._core.struct import Struct, field, fields

__all__ = [
    "Agent",
    "Box",
    "Clock",
    "Discrete",
    "Env",
    "HostEnv",
    "Mean",
    "MultiDiscrete",
    "NoEnv",
    "Phases",
    "Source",
    "Space",
    "Spec",
    "Struct",
    "field",
    "fields",
    "is_space",
    "map_spaces",
]
