"""Rows for curricula, tasks, objectives, goals, self-play, planning, turns and flows."""

import flax.linen as nn

import jaxrl
from jaxrl import agents, envs
from width_rows import plain
from width_rows.common import Sides, row
from width_rows.plain import Network
from width_rows.training import training

_PASSES = "The networks' passes"


@row("space", "The same with SPaCE", "The same with no curriculum", "space")
@row("plr", "PPO's with PLR, on MetaMaze-misc", "The same with no curriculum", "plr")
def _curriculum(method: str) -> Sides:
    env = envs.make("MetaMaze-misc")
    paced = envs.curriculum(env, method)
    return training(agents.PPO(), paced, 40_960), training(agents.PPO(), env, 40_960)


@row("moore", "PPO's with MOORE, on ten Acrobots", "That of one, with four times the epochs")
def _moore() -> Sides:
    env = envs.make("Acrobot-v1")
    tasks = envs.multi_task([env.replace(link_mass_2=1 + i / 10) for i in range(10)])
    ours = training(agents.PPO(network="moore"), tasks, 20_480)
    return ours, training(agents.PPO(epochs=16), env, 20_480)


@row("pdmorl", "PD-MORL's with 3x128, on DeepSeaTreasure", _PASSES)
def _pdmorl() -> Sides:
    agent = agents.PDMORL(hidden_sizes=(128,) * 3, warmup_steps=128)
    network = Network(8, agent.hidden_sizes, nn.relu)
    learning = plain.updates(network, (agent.batch_size, 123), 500, learners=1, forward=2)
    return training(agent, envs.make("DeepSeaTreasure"), 4128), learning


@row("hiql", "HIQL's with 2x128, on PointMaze", _PASSES)
def _hiql() -> Sides:
    agent = agents.HIQL(hidden_sizes=(128, 128))
    maze = envs.make("PointMaze")
    data = jaxrl.data.collect("random", maze, steps=100_000)
    # Six more values each pass the encoder and two critics.
    network = Network(10, agent.hidden_sizes, nn.gelu)
    learning = plain.updates(network, (agent.batch_size, 12), 100, learners=6, forward=18)
    return training(agent, maze, 100, data=data), learning


@row("self-play", "Gumbel's in self-play with 2x256, on Connect Four", _PASSES)
def _self_play() -> Sides:
    agent = agents.Gumbel(network="mlp", hidden_sizes=(256, 256))
    network = Network(7, agent.hidden_sizes, nn.relu)
    # For each of a minibatch's rows, an epoch's share of two networks at 17 nodes.
    learning = plain.updates(network, (128, 91), 4 * 32, learners=2, forward=9)
    return training(agent, envs.make("pgx/connect_four", opponent="self"), 4096), learning


@row("tdmpc2", "TD-MPC2's with 2x96, on Reacher-misc", _PASSES)
def _tdmpc2() -> Sides:
    agent = agents.TDMPC2(hidden_sizes=(96, 96), warmup_steps=4, batch_size=64)
    # Five critics, three heads and the prior learn. Planning is nine passes, and the rest eight.
    network = Network(agent.num_atoms, agent.hidden_sizes, nn.swish)
    learning = plain.updates(network, (3 * 64, 66), 50, learners=9, forward=17)
    return training(agent, envs.make("Reacher-misc"), 54), learning


@row("gigpo", "GiGPO's on tokens/maze", "Dr. GRPO's")
def _gigpo() -> Sides:
    sides = (agents.TokenGRPO(objective=x, group_size=16) for x in ("gigpo", "dr_grpo"))
    ours, plainer = (training(agent, envs.make("tokens/maze"), 10_240) for agent in sides)
    return ours, plainer


@row("sac-flow", "SAC Flow's with 2x128, on Reacher-misc", "CrossQ's")
def _sac_flow() -> Sides:
    sides = (x(hidden_sizes=(128, 128), warmup_steps=128) for x in (agents.SACFlow, agents.CrossQ))
    ours, plainer = (training(agent, envs.make("Reacher-misc"), 428) for agent in sides)
    return ours, plainer
