"""Prints the tables of docs/comparisons.md.

The seeds were not used in tuning (those were 0 to 7).
"""

import argparse
from collections.abc import Iterator
from typing import Any

import numpy as np

import jaxrl
from jaxrl import agents, envs, stats

SEEDS = list(range(1000, 1004))
Rows = Iterator[list[Any]]  # the first is the header


def sweep(agent: jaxrl.Agent, env: jaxrl.Env, steps: int, **options: Any) -> jaxrl.Sweep:
    defaults = {"seeds": SEEDS, "num_evals": 1, "eval_episodes": 100}
    return jaxrl.sweep(agent, env, steps=steps, **defaults | options)


def spread(values: Any, form: str = ".4g") -> str:
    median, low, high = (
        "never" if np.isinf(x) else format(x, form)
        for x in (np.median(values), np.min(values), np.max(values))
    )
    return median if low == high else f"{median} ({low} to {high})"


def steps_to(level: float, returns: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """For each seed, the step of the first evaluation at `level`."""
    return np.where(returns >= level, steps, np.inf).min(axis=1)


def memory_speed() -> Rows:
    yield ["Rollout length", "GRU, steps/s", "S5, steps/s"]
    env = envs.make("CartPole-v1", hide="velocity")
    for length in 128, 1024:
        speeds: dict[str, list[float]] = {"gru": [], "s5": []}
        for seed in SEEDS[:3]:
            for kind, found in speeds.items():
                agent = agents.RecurrentPPO(memory=kind, num_envs=16, rollout_length=length)
                run = jaxrl.train(agent, env, steps=2**17, seed=seed, num_evals=1, num_logs=1)
                found.append(run.steps[-1] / run.timing.train_s)
        yield [f"{length:,}", *(spread(np.round(x, -2), ",.0f") for x in speeds.values())]


def mingru_and_muon() -> Rows:
    """Muon has three times Adam's rate."""
    yield ["Task and goal", "Choice", "Steps to the goal", "Seconds of training to it"]
    for name, params, goal in ("Recall", {}, 0.95), ("CartPole-v1", {"hide": "velocity"}, 450):
        for memory, optimizer in ("gru", "adam"), ("mingru", "adam"), ("mingru", "muon"):
            agent, steps = agents.preset("recurrent_ppo", name)
            rate = agent.learning_rate * (3 if optimizer == "muon" else 1)
            agent = agent.replace(memory=memory, optimizer=optimizer, learning_rate=rate)
            found = sweep(agent, envs.make(name, **params), steps, num_evals=70)
            needed = steps_to(goal, found.returns[0], found.steps)
            seconds = needed * found.timing.train_s / (steps * len(SEEDS))
            choice = f"{memory}, {optimizer}"
            yield [f"{name}: {goal}", choice, spread(needed, ",.0f"), spread(seconds, ".2f")]


def dpo() -> Rows:
    yield ["10 seeds on spring hopper", "Estimate", "95% interval"]
    env, scores = envs.make("brax/hopper", backend="spring"), {}
    for name in "ppo", "dpo":
        agent, seeds = agents.preset(name, env).agent, list(range(1000, 1010))
        scores[name] = sweep(agent, env, 500_000, seeds=seeds, eval_episodes=16).scores()
        estimate, low, high = stats.interval(scores[name])
        yield [f"{name.upper()}'s return, IQM", f"{estimate:.0f}", f"{low:.0f} to {high:.0f}"]
    chance = stats.interval(scores["dpo"], stats.probability_of_improvement, baseline=scores["ppo"])
    yield [
        "Probability of improvement over PPO",
        f"{chance[0]:.2f}",
        f"{chance[1]:.2f} to {chance[2]:.2f}",
    ]


def offline_to_online() -> Rows:
    yield ["Method", "Env steps", "First at -200", "Lowest after that", "Final return"]
    env = envs.make("Pendulum-v1")
    data = jaxrl.data.collect("random", env, steps=100_000, seed=SEEDS[0])

    def row(label: str, agent: jaxrl.Agent, steps: int, offline: Any = None, **more: Any) -> Any:
        options = {"steps": steps, "num_evals": steps // 100, "eval_episodes": 100, **more}
        if offline is None:
            result = sweep(agent, env, **options)
            returns, at = result.returns[0], result.steps[0]
        else:  # Each seed has an offline run of its own.
            first = sweep(offline.agent, env, offline.steps, data=data)
            runs = [jaxrl.train(agent, env, seed=s, init=first.run(0, s), **options) for s in SEEDS]
            returns, at = np.array([run.returns for run in runs]), runs[0].steps
        reached = steps_to(-200, returns, at)
        lowest = [
            x[at >= min(step, at[-1])].min() for x, step in zip(returns, reached, strict=True)
        ]
        return [
            label,
            f"{steps:,}",
            *(spread(x, ",.0f") for x in (reached, lowest, returns[:, -1])),
        ]

    rlpd, wsrl = agents.preset("rlpd", env), agents.preset("sac", "wsrl")
    yield row("SAC from scratch, its preset", *agents.preset("sac", env))
    alike = rlpd.agent.replace(offline_share=0)
    yield row("SAC from scratch, with RLPD's UTD ratio and critics", alike, 4000)
    yield row("RLPD", *rlpd, data=data)
    yield row("CQL, then SAC (WSRL)", *wsrl, offline=agents.preset("cql", "wsrl"))
    for name in "iql", "cql":
        offline = agents.preset(name, env)
        online = offline.agent.replace(online=True, warmup_steps=200)
        yield row(f"{name.upper()}, then fine-tuned", online, 2000, offline=offline, data=data)


def jump_start() -> Rows:
    yield ["Agent", "Guide", "Env steps to -110, the guide's included", "Final return"]
    env = envs.make("MountainCar-v0")
    guided = envs.jump_start(env, lambda obs: 2 * (obs[1] >= 0))  # pushes the way that it moves
    for name in "dqn", "ppo":
        for each in env, guided:
            agent, steps = agents.preset(name, env)
            result = sweep(agent, each, steps, num_evals=50, num_logs=50)
            taken = np.diff(result.steps[0], prepend=0)
            if each is guided:
                length, lead = (result.metrics[n][0] for n in ("episode_length", "guide_steps"))
                taken = taken * length / np.maximum(length - lead, 1)
            reached = steps_to(-110, result.returns[0], np.cumsum(taken, axis=-1)).round(-3)
            cells = spread(reached, ",.0f"), spread(result.scores(), ".0f")
            yield [name.upper(), "Yes" if each is guided else "No", *cells]


class SeparatePasses(agents.CrossQ):
    def both_values(self, params: Any, state: Any, now: Any, after: Any) -> Any:
        return [self.critic(state.spec).apply(params["critic"], *half) for half in (now, after)]


def crossq() -> Rows:
    tasks = {"Pendulum-v1": 20_000, "gymnasium/HalfCheetah-v5": 40_000}
    yield ["CrossQ's critic", *(f"{name} at {steps:,} steps" for name, steps in tasks.items())]
    for label, kind in ("One batch", agents.CrossQ), ("A pass for each", SeparatePasses):
        agent = kind(learning_rate_decay=1)
        found = [sweep(agent, envs.make(name), n, eval_episodes=32) for name, n in tasks.items()]
        yield [label, *(spread(each.scores(), ".0f") for each in found)]


def randomization() -> Rows:
    lengths, nominal = (0.05, 3.5, 4.0, 5.0), envs.make("CartPole-v1")
    yield ["Trained on a length of", *(f"Return at {length}" for length in lengths)]
    agent, steps = agents.preset("ppo", nominal)
    for label, env in ("0.5", nominal), ("0.1 to 3", envs.randomize(nominal, length=(0.1, 3))):
        result = sweep(agent, env, steps)
        policies = [result.run(0, seed).policy for seed in SEEDS]
        held_out = [nominal.replace(length=length) for length in lengths]
        scores = [[jaxrl.evaluate(p, e, episodes=100).mean() for p in policies] for e in held_out]
        yield [label, *(spread(np.array(x), ".0f") for x in scores)]


TABLES = {
    table.__name__: table
    for table in (
        memory_speed,
        mingru_and_muon,
        dpo,
        offline_to_online,
        jump_start,
        crossq,
        randomization,
    )
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=list(TABLES), default=list(TABLES))
    names = parser.parse_args().tables
    jaxrl.setup()
    for name in names:
        for number, row in enumerate(TABLES[name]()):
            print(f"| {' | '.join(row)} |" + f"\n{'|---' * len(row)}|" * (number == 0), flush=True)
        print()


if __name__ == "__main__":
    main()
