"""The algorithms, one file each, and their tuned settings."""

from typing import TYPE_CHECKING, Any

from jaxrl.agents import _catalog, base
from jaxrl.agents.presets import Preset, names, preset

if TYPE_CHECKING:
    from jaxrl.agents.dqn import DQN
    from jaxrl.agents.iql import IQL
    from jaxrl.agents.off_policy.crossq import CrossQ
    from jaxrl.agents.off_policy.flashsac import FlashSAC
    from jaxrl.agents.off_policy.gail import GAIL
    from jaxrl.agents.off_policy.maxinfo import MaxInfo
    from jaxrl.agents.off_policy.mrq import MRQ
    from jaxrl.agents.off_policy.pdmorl import PDMORL
    from jaxrl.agents.off_policy.recurrent_dqn import RecurrentDQN
    from jaxrl.agents.off_policy.rlpd import RLPD
    from jaxrl.agents.off_policy.sac_flow import SACFlow
    from jaxrl.agents.off_policy.td3 import TD3
    from jaxrl.agents.off_policy.tdmpc2 import TDMPC2
    from jaxrl.agents.off_policy.tqc import TQC
    from jaxrl.agents.offline.bc import BC
    from jaxrl.agents.offline.cql import CQL
    from jaxrl.agents.offline.crr import CRR
    from jaxrl.agents.offline.fql import FQL
    from jaxrl.agents.offline.hiql import HIQL
    from jaxrl.agents.offline.ipl import IPL
    from jaxrl.agents.offline.ravl import RAVL
    from jaxrl.agents.offline.rebrac import ReBRAC
    from jaxrl.agents.offline.spot import SPOT
    from jaxrl.agents.on_policy.cat import CaT
    from jaxrl.agents.on_policy.dpo import DPO
    from jaxrl.agents.on_policy.grpo import GRPO
    from jaxrl.agents.on_policy.gumbel import Gumbel
    from jaxrl.agents.on_policy.mappo import MAPPO
    from jaxrl.agents.on_policy.mdpo import MDPO
    from jaxrl.agents.on_policy.poppy import Poppy
    from jaxrl.agents.on_policy.ppo_lagrangian import PPOLagrangian
    from jaxrl.agents.on_policy.pqn import PQN
    from jaxrl.agents.on_policy.recurrent_ppo import RecurrentPPO
    from jaxrl.agents.on_policy.reppo import REPPO
    from jaxrl.agents.on_policy.rnd import RND
    from jaxrl.agents.on_policy.token_grpo import TokenGRPO
    from jaxrl.agents.ppo import PPO
    from jaxrl.agents.sac import SAC
    from jaxrl.agents.td3bc import TD3BC

__all__ = [
    "BC",
    "CQL",
    "CRR",
    "DPO",
    "DQN",
    "FQL",
    "GAIL",
    "GRPO",
    "HIQL",
    "IPL",
    "IQL",
    "MAPPO",
    "MDPO",
    "MRQ",
    "PDMORL",
    "PPO",
    "PQN",
    "RAVL",
    "REPPO",
    "RLPD",
    "RND",
    "SAC",
    "SPOT",
    "TD3",
    "TD3BC",
    "TDMPC2",
    "TQC",
    "CaT",
    "CrossQ",
    "FlashSAC",
    "Gumbel",
    "MaxInfo",
    "PPOLagrangian",
    "Poppy",
    "Preset",
    "ReBRAC",
    "RecurrentDQN",
    "RecurrentPPO",
    "SACFlow",
    "TokenGRPO",
    "base",
    "names",
    "preset",
]


def __getattr__(name: str) -> Any:
    # An agent's file is imported when its class, that file or its folder is first asked for.
    for kind, path in _catalog.PATHS.items():
        if name in (path.rpartition(".")[2], path.partition(".")[0]):
            found = _catalog.agent_class(kind)
            globals()[found.__name__] = found
    if name not in globals():
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return globals()[name]


def __dir__() -> list[str]:
    return [*globals().keys() | __all__]
