"""The rows of docs/results.md, by table."""

import dataclasses
import functools
from typing import Any

SMALL = "locomotion/small"


@dataclasses.dataclass(frozen=True)
class Row:
    agent: str
    env: str
    seeds: int = 10
    data: str | None = None  # a key of COLLECTED or SCRIPTED, or the name of a file
    steps: int | None = None  # if not the preset's
    preset: str | None = None  # if not the env's
    after: str | None = None  # an offline agent, whose preset of that name trains first
    fields: dict[str, Any] = dataclasses.field(default_factory=dict)  # changes to the preset
    params: dict[str, Any] = dataclasses.field(default_factory=dict)  # of the env
    labels: str | None = None  # how rewards are made anew, from the data's best episode
    peer: str | None = None  # a library whose agent of this name trains, with our preset's values
    comparisons: int | None = None  # between segments of the data
    goal: float | None = None  # a return, the steps to which are counted
    has_curve: bool = False  # whether each fifth of the run is evaluated

    @property
    def name(self) -> str:
        changes = [f"{name}={x}" for name, x in (self.fields | self.params).items()]
        changes += [f"comparisons={self.comparisons}"] if self.comparisons else []
        changes += [f"steps={self.steps}"] if self.steps and self.has_curve else []
        changes += [f"goal={self.goal}"] if self.goal else []
        data = self.data, self.labels, self.peer, self.preset if self.preset != SMALL else None
        return ":".join(filter(None, [self.agent, self.env, *data, *changes]))

    @property
    def episodes(self) -> int:
        noisy = "Umbrella" in self.env or self.env in ("Recall", "MultiArmedBandit", FOUR)
        if self.env in ("CombinationLock", "DeepSeaTreasure"):  # in which nothing is random
            return 1
        if self.has_curve and self.env in ("Pendulum-v1", _CAR):  # where each step is planned
            return 16
        if self.env in ("tokens/maze", "PointMaze"):
            return 200
        if self.agent == "token_grpo":
            return 256 if self.env == GPT2 else 1_000
        is_costly = self.env.startswith("brax/") or self.has_curve
        is_costly |= self.env in MUJOCO and self.data not in D4RL
        return 4_000 if noisy else 32 if is_costly else 100


# The env, and the agent that collects with its budget, or none. Then the steps, and if greedily.
COLLECTED: dict[str, tuple[str, str | None, int, int, bool]] = {
    "cartpole-random": ("CartPole-v1", None, 0, 100_000, False),
    "pendulum-random": ("Pendulum-v1", None, 0, 100_000, False),
    "pendulum-expert": ("Pendulum-v1", "sac", 20_000, 50_000, True),
    "pendulum-4-episodes": ("Pendulum-v1", "sac", 20_000, 800, True),
    "hopper-medium": ("brax/hopper", "ppo", 200_000, 200_000, False),
    "hopper-good": ("brax/hopper", "ppo", 400_000, 200_000, False),
}
#: The function in tasks.py that makes each, and its steps or episodes.
SCRIPTED = {"walks": ("walks", 100_000), "5-swings": ("swings", 5)}
_HOPPER, WALKER = "gymnasium/Hopper-v5", "gymnasium/Walker2d-v5"
POLICIES = {_HOPPER: "log_Hopper-v1_4.h5", WALKER: "log_Walker2d-v1_1.h5"}
# By env and name, the training iterations of the policies that collect a data set.
LOCOMOTION = {
    (_HOPPER, "medium"): (20,),
    (_HOPPER, "mixed"): (0, 20, 40, 60, 80),
    (WALKER, "medium"): (60,),
    (WALKER, "mixed"): (0, 20, 40, 60, 80),
}
FILES = {
    "pendulum_random_v1.1.0.h5": "Pendulum-v1",
    "pendulum_v1.1.0.h5": "Pendulum-v1",
    "cartpole_random_v1.1.0.h5": "CartPole-v1",
    "expert_cartpole.npz": "CartPole-v1",
    "acrobot_dataset.csv": "Acrobot-v1",
}
D4RL = {
    "halfcheetah_medium-v2.hdf5": "gymnasium/HalfCheetah-v5",
    "hopper_medium-v2.hdf5": "gymnasium/Hopper-v5",
    "walker2d_medium-v2.hdf5": "gymnasium/Walker2d-v5",
}
GAMES = [f"{game}-MinAtar" for game in ("Asterix", "Breakout", "Freeway", "SpaceInvaders")]
MUJOCO = [f"gymnasium/{task}-v5" for task in ("HalfCheetah", "Hopper", "Walker2d")]

_DISCRETE, _BOX = ["ppo", "dqn", "pqn"], ["ppo", "sac", "td3"]
_REMEMBERING = ["ppo", "recurrent_ppo"]
WITHOUT_PRESET = {
    "MountainCar-v0": ["ppo"],
    "Catch-bsuite": [*_DISCRETE, "sac", "grpo"],
    "DeepSea-bsuite": ["dqn", "pqn"],
    "DiscountingChain-bsuite": _DISCRETE,
    "MemoryChain-bsuite": ["ppo"],
    "SimpleBandit-bsuite": ["ppo"],
    "UmbrellaChain-bsuite": _DISCRETE,
    "BernoulliBandit-misc": _DISCRETE,
    "FourRooms-misc": _DISCRETE,
    "FrozenLake-misc": _DISCRETE,
    "GaussianBandit-misc": _DISCRETE,
    "MetaMaze-misc": _REMEMBERING,
    "PointRobot-misc": _REMEMBERING,
    "Pong-misc": ["ppo"],
    "Reacher-misc": _BOX,
    "Snake-misc": ["ppo"],
    "Swimmer-misc": ["sac"],
}


def _offline(data: str, env: str) -> list[Row]:
    has_box = env not in ("CartPole-v1", "Acrobot-v1")
    return [Row(agent, env, 4, data) for agent in ["iql", "cql", *["td3bc"] * has_box, "bc"]]


def _locomotion(env: str, data: str) -> list[Row]:
    row = functools.partial(Row, env=env, seeds=3, data=data, preset=SMALL)
    return [
        *map(row, ["bc", "iql", "cql", "td3bc", "rebrac", "crr", "spot", "fql"]),
        row("ravl", fields={"termination": "hopper" if env == _HOPPER else "walker2d"}),
        row("iql", fields={"value_objective": "dual"}),
        row("cql", fields={"calibrate": True}),
    ]


def _d4rl(file: str, env: str) -> list[Row]:
    params = {"xml_file": "walker2d.xml"} if env == WALKER else {}  # for the data's friction
    names = ["iql", "cql", "td3bc", "rebrac", "crr", "spot", "ravl", "bc"]
    return [Row(agent, env, 4, file, params=params) for agent in names]


GPT2, FOUR, _TSP = "distilbert/distilgpt2", "pgx/connect_four", {"num_cities": 10}
OBJECTIVES = [
    Row("token_grpo", "tokens/reverse", 5, fields={"objective": name})
    for name in ("grpo", "dr_grpo", "dapo", "gspo", "rloo")
]
_SHOWN = "pendulum-4-episodes"
_NEWER = "rebrac", "crr", "spot", "fql", "ravl"
CRAFTAX = "craftax/Craftax-Classic-Symbolic-v1"
_NOVELTY = {"extensions": "Novelty"}
_CAR, _HEADS = "MountainCarContinuous-v0", ("quantile", "hl_gauss")
_SIMBA = {"network": "simba", "hidden_sizes": (32,)}
_BLIND, _MEMORIES = {"hide": "velocity"}, ("gru", "mingru", "s5")
_PULLS, _BRIEF = {"trials": 50}, {"gamma": 0.9, "gae_lambda": 0.3}
_PLAIN, _WIDER = {"network": "mlp"}, {"hidden_sizes": (128, 128)}
_FAR, _HELD = {"min_distance": 7}, {"action_repeat": 4}
_CONTROL = [f"playground/{task}" for task in ("CheetahRun", "FingerSpin", "CartpoleSwingup")]
TABLES = {
    "online": [
        *(Row("ppo", env) for env in ("CartPole-v1", "Acrobot-v1", "Pendulum-v1")),
        Row("ppo", "playground/CartpoleBalance", 4),
        *(Row("ppo", env, 4) for env in ("brax/inverted_pendulum", "brax/hopper")),
        *(Row("ppo", f"{family}/CartPole-v1", 4) for family in ("gymnasium", "envpool")),
        *(Row(agent, "CartPole-v1") for agent in ("dpo", "mdpo")),
        Row("grpo", "CartPole-v1", 4),
        *(Row("grpo", "CartPole-v1", 4, fields={"baseline": x}) for x in ("rloo", "remax")),
        Row("grpo", "CartPole-v1", 4, fields={"ratio": "episode"}),
        *(Row("sac", env) for env in ("Pendulum-v1", "CartPole-v1")),
        *(Row("sac", env, 4) for env in ("brax/inverted_pendulum", "brax/hopper")),
        Row("td3", "Pendulum-v1"),
        Row("sac", "playground/CartpoleSwingup", 4),
        Row("td3", "brax/hopper", 4),
        *(Row("dqn", env) for env in ("CartPole-v1", "Acrobot-v1", "MountainCar-v0")),
        Row("dqn", "Breakout-MinAtar", 4),
        *(Row("pqn", env) for env in ("CartPole-v1", "Acrobot-v1")),
        Row("pqn", "MountainCar-v0", 5),
        *(Row(agent, "Swimmer-misc", 5) for agent in ("ppo", "td3")),
        *(Row("dqn", "MountainCar-v0", 5, fields={"distribution": x}) for x in _HEADS),
        *(Row(agent, "Pendulum-v1", 5) for agent in ("crossq", "tqc", "mrq")),
        Row("sac", "Pendulum-v1", 5, fields=_SIMBA),
        Row("mrq", "CartPole-v1", 5),
        Row("recurrent_ppo", "MemoryChain-bsuite", 5),
    ],
    "exploration": [
        *(Row(agent, _CAR, 5) for agent in ("ppo", "sac", "td3", "maxinfo")),
        *(Row(agent, _CAR, 5, fields={"noise": "white"}) for agent in ("sac", "td3")),
        Row("maxinfo", _CAR, 5, fields={"info_coef": 0}),
        Row("rnd", "MountainCar-v0", 5),
        Row("ppo", "DeepSea-bsuite", 5),
        *(Row(a, "DeepSea-bsuite", 5, steps=10**6, params={"size": 16}) for a in ("ppo", "rnd")),
        Row("sac", _CAR, 5, fields={"noise": "white"} | _NOVELTY),
        *(
            Row("dqn", "DeepSea-bsuite", 5, steps=100_000, fields=x, params={"size": 16})
            for x in ({}, _NOVELTY)
        ),
    ],
    "teacher": [
        Row("ppo", "Acrobot-v1", 5, fields=x, goal=-100) for x in ({}, {"extensions": "Teacher"})
    ],
    "mujoco": [
        *(Row("flashsac", env, 3, has_curve=True) for env in MUJOCO),
        *(Row("crossq", env, 3) for env in MUJOCO),
        *(Row(agent, MUJOCO[0], 3) for agent in ("sac", "tqc", "mrq", "td3")),
        Row("sac", MUJOCO[0], 3, preset="simba"),
    ],
    "playground": [
        Row("flashsac", _CONTROL[0], 3, has_curve=True),
        *(Row(agent, env, 3, has_curve=True) for env in _CONTROL for agent in ("reppo", "ppo")),
    ],
    "memory": [
        row
        for env, params, steps in [("Recall", {}, 150_000), ("CartPole-v1", _BLIND, 300_000)]
        for row in [
            Row("ppo", env, 4, steps=steps, params=params),
            *(Row("recurrent_ppo", env, 4, params=params, fields={"memory": x}) for x in _MEMORIES),
            Row("dqn", env, 4, steps=steps // 3 * 2, params=params),
            Row("recurrent_dqn", env, 4, params=params),
        ]
    ],
    "context": [
        Row("ppo", "MultiArmedBandit", 5, steps=10**6, fields=_BRIEF, params=_PULLS),
        Row("recurrent_ppo", "MultiArmedBandit", 5, params=_PULLS, fields={"memory": "gru"}),
        Row("recurrent_ppo", "MultiArmedBandit", 5, params=_PULLS),
    ],
    "curricula": [
        Row("ppo", "CombinationLock", 10, steps=steps, params=lock | {"curriculum": x}, goal=1)
        for lock, steps in [({}, 30_000), ({"bits": 20, "silent": True}, None)]
        for x in ("uniform", "plr", "space")
    ],
    "tasks": [
        Row("ppo", "CartPole-v1", 5, preset="moore", params={"tasks": x}, fields=y, has_curve=True)
        for x, y in [("observed", {}), ("observed", _PLAIN), ("blind", _PLAIN)]
    ],
    "objectives": [
        *(Row("pdmorl", "DeepSeaTreasure", 5, fields=x) for x in ({}, {"alignment": 0})),
        Row("dqn", "DeepSeaTreasure", 5, steps=200_000),
    ],
    "hiql": [
        *(
            Row("hiql", "PointMaze", 5, "walks", params=_FAR, fields=x)
            for x in ({}, {"actor_trains_encoder": False})
        ),
        Row("gcbc", "PointMaze", 5, "walks", 15_000, params=_FAR, fields=_WIDER),
    ],
    "self_play": [
        Row("gumbel", "pgx/tic_tac_toe", 5, params={"opponent": x}) for x in ("self", "random")
    ],
    "planning": [
        Row("tdmpc2", "Pendulum-v1", 5, has_curve=True),
        Row("sac", "Pendulum-v1", 5, steps=5000, has_curve=True),
        Row("tdmpc2", _CAR, 5, "5-swings", params=_HELD, has_curve=True),
        Row("sac", _CAR, 5, None, 4000, fields={"noise": "white"}, params=_HELD, has_curve=True),
    ],
    "turns": [
        Row("token_grpo", "tokens/maze", 5, fields=x, goal=0.9) for x in ({}, {"step_weight": 0})
    ],
    "flow": [
        Row("sac_flow", "Pendulum-v1", 5, fields=x)
        for x in ({}, {"flow_steps": 16}, {"flow_steps": 16, "gated": False})
    ],
    "suites": [
        *(Row("ppo", f"jumanji/{task}", 4) for task in ("TSP-v1", "Game2048-v1", "Snake-v1")),
        Row("ppo", CRAFTAX, 4),
        *(Row("ppo", f"navix/Navix-DoorKey-{size}-v0", 4) for size in ("5x5", "Random-6x6")),
        Row("ppo", "navix/Navix-DoorKey-8x8-v0", 3),
        *(Row(agent, "jaxmarl/MPE_simple_spread_v3", 4) for agent in ("ppo", "mappo")),
    ],
    "goals": [Row("dqn", "BitFlip", 4), Row("dqn", "BitFlip", 4, fields={"hindsight": False})],
    "tokens": [
        *OBJECTIVES,
        *(Row("token_grpo", f"tokens/{task}", 4) for task in ("reverse", "add")),
        Row("token_grpo", GPT2, 3),
    ],
    "search": [
        Row("gumbel", "CartPole-v1", 4),
        *(Row(agent, FOUR, 4) for agent in ("gumbel", "ppo")),
        Row("poppy", "jumanji/TSP-v1", 3, params=_TSP),
        Row("poppy", "jumanji/TSP-v1", 3, params=_TSP, fields={"parent_fraction": 1}),
    ],
    "constraints": [Row(agent, "SafeCartPole", 16) for agent in ("ppo", "cat", "ppo_lagrangian")],
    "imitation": [
        *(Row(agent, "Pendulum-v1", 4, _SHOWN) for agent in ("gail", "bc")),
        Row("ipl", "Pendulum-v1", 4, "pendulum-random", comparisons=500),
    ],
    "minatar": [
        row
        for game, millions in zip(GAMES, (7, 10, 5, 4), strict=True)
        for row in (Row("pqn", game, 3, steps=millions * 10**6), Row("ppo", game, 3))
    ],
    "defaults": [Row(agent, env, 4) for env, agents in WITHOUT_PRESET.items() for agent in agents],
    "collected": [
        *(
            r
            for data, (env, *_) in COLLECTED.items()
            if data != _SHOWN
            for r in _offline(data, env)
        ),
        Row("rlpd", "Pendulum-v1", 4, "pendulum-random"),
        Row("sac", "Pendulum-v1", 4, "pendulum-random", preset="wsrl", after="cql"),
    ],
    "files": [
        *(row for file, env in FILES.items() for row in _offline(file, env)),
        *(Row(agent, "Pendulum-v1", 4, file) for file in list(FILES)[:2] for agent in _NEWER),
    ],
    "locomotion": [
        *(row for env, data in LOCOMOTION for row in _locomotion(env, data)),
        Row("rebrac", WALKER, 3, "mixed", preset="d4rl/walker2d"),
        Row("iql", _HOPPER, 3, "mixed", preset=SMALL, peer="d3rlpy"),
    ],
    "labelled": [
        Row("iql", env, 3, "mixed", preset=SMALL, labels=method, fields=fields)
        for env in POLICIES
        for method in ("seabo", "otr")
        for fields in ({}, {"layer_norm": False})
    ],
    "d4rl": [
        *(row for file, env in D4RL.items() for row in _d4rl(file, env)),
        Row("rlpd", "gymnasium/Hopper-v5", 4, "hopper_medium-v2.hdf5"),
    ],
}
ROWS = {row.name: row for rows in TABLES.values() for row in rows}
# The tasks by which docs/agents.md chooses: an env and its data, and what they stand for.
TASKS = {
    ("CartPole-v1", None): "Discrete actions, dense rewards",
    ("MountainCar-v0", None): "Discrete actions, sparse rewards",
    ("Breakout-MinAtar", None): "Small images",
    ("Pendulum-v1", None): "Continuous actions, dense rewards",
    (_CAR, None): "Continuous actions, sparse rewards",
    **{(env, None): "Locomotion, costly steps" for env in MUJOCO},
    ("brax/hopper", None): "Locomotion in JAX",
    **{(env, None): "Control in JAX" for env in _CONTROL},
    (FOUR, None): "A board game",
    ("Pendulum-v1", "pendulum-random"): "Offline, random data",
    **{(env, data): f"Offline, {data} data" for env, data in LOCOMOTION},
}

_GYMNAX = {  # its README's checkpoints of PPO
    "CartPole-v1": 500,
    "Acrobot-v1": -80,
    "Pendulum-v1": -130,
    "MountainCar-v0": -118,
    "MountainCarContinuous-v0": 92,
    "Asterix-MinAtar": 15,
    "Breakout-MinAtar": 28,
    "Freeway-MinAtar": 58,
    "SpaceInvaders-MinAtar": 131,
    "Catch-bsuite": 1,
    "DeepSea-bsuite": 0,
    "DiscountingChain-bsuite": 1.1,
    "MemoryChain-bsuite": 0.1,
    "UmbrellaChain-bsuite": 1,
    "FourRooms-misc": 1,
}
_ZOO = {  # the return, and the budget
    "ppo:gymnasium/CartPole-v1": (500, "100k"),
    "dqn:CartPole-v1": (500, "50k"),
    "dqn:Acrobot-v1": (-77, "100k"),
    "dqn:MountainCar-v0": (-101, "120k"),
    "sac:Pendulum-v1": (-157, "20k"),
    "sac:MountainCarContinuous-v0": (95, "50k"),
    "td3:Pendulum-v1": (-152, "20k"),
    "td3:MountainCarContinuous-v0": (93, "300k"),
}
_CORL = {"iql": (46.2, 56.8, 77.2), "td3bc": (48.1, 46.5, 72.7), "cql": (48.7, 77.6, 80.2)}
_PQN = zip(GAMES, (18.7, 70.7, 65.1, 154.7), strict=True)
PUBLISHED = {
    **{f"pqn:{game}": f"{score} at 5.2M (Ajax)" for game, score in _PQN},
    **{
        f"crossq:{env}": f"{x} (SimbaV2)" for env, x in zip(MUJOCO, (8112, 2764, 3914), strict=True)
    },
    **{
        f"flashsac:{env}": f"{x} (FlashSAC)"
        for env, x in zip(MUJOCO, (9815, 2121, 3299), strict=True)
    },
    f"mrq:{MUJOCO[0]}": "7872 (SimbaV2)",
    "dqn:MountainCar-v0:distribution=quantile": "-106 at 120k (Zoo)",
    "sac:playground/CartpoleSwingup": "865 at 1M (Ajax)",
    f"ppo:{CRAFTAX}": "4.2 (Crafter's PPO); 15.3 (Dedieu et al.)",
    **{f"ppo:{env}": f"{score} (gymnax)" for env, score in _GYMNAX.items()},
    **{name: f"{score} at {steps} (Zoo)" for name, (score, steps) in _ZOO.items()},
    **{
        next(r.name for r in _d4rl(file, env) if r.agent == agent): f"{score} (JAX-CORL)"
        for agent, scores in _CORL.items()
        for (file, env), score in zip(D4RL.items(), scores, strict=True)
    },
}
