"""Where each agent is, so that a run imports only its own."""

import importlib

from jaxrl import Agent

#: By the name of its file, which is also that of its preset.
PATHS = {
    path.split(".")[-2]: path
    for path in [
        "ppo.PPO",
        "on_policy.recurrent_ppo.RecurrentPPO",
        "on_policy.mappo.MAPPO",
        "on_policy.dpo.DPO",
        "on_policy.mdpo.MDPO",
        "on_policy.grpo.GRPO",
        "on_policy.rnd.RND",
        "on_policy.reppo.REPPO",
        "sac.SAC",
        "off_policy.crossq.CrossQ",
        "off_policy.sac_flow.SACFlow",
        "off_policy.flashsac.FlashSAC",
        "off_policy.tqc.TQC",
        "off_policy.maxinfo.MaxInfo",
        "off_policy.td3.TD3",
        "off_policy.mrq.MRQ",
        "off_policy.tdmpc2.TDMPC2",
        "dqn.DQN",
        "off_policy.pdmorl.PDMORL",
        "off_policy.recurrent_dqn.RecurrentDQN",
        "on_policy.pqn.PQN",
        "iql.IQL",
        "offline.cql.CQL",
        "td3bc.TD3BC",
        "offline.rebrac.ReBRAC",
        "offline.crr.CRR",
        "offline.spot.SPOT",
        "offline.fql.FQL",
        "offline.ravl.RAVL",
        "offline.hiql.HIQL",
        "offline.bc.BC",
        "off_policy.rlpd.RLPD",
        "on_policy.ppo_lagrangian.PPOLagrangian",
        "on_policy.cat.CaT",
        "off_policy.gail.GAIL",
        "offline.ipl.IPL",
        "on_policy.gumbel.Gumbel",
        "on_policy.poppy.Poppy",
        "on_policy.token_grpo.TokenGRPO",
    ]
}


def agent_class(kind: str) -> type[Agent]:
    module, _, name = PATHS[kind].rpartition(".")
    found: type[Agent] = getattr(importlib.import_module(f"{__package__}.{module}"), name)
    return found
