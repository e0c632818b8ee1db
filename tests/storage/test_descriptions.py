"""Describing a run never fails, and notices a changed function."""

import dataclasses
import functools
import inspect
import json
import types
import warnings

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import ROOT, Fixed, stop_at

import jaxrl
from jaxrl import ConfigError
from jaxrl._describe import labels
from jaxrl._describe.description import describe
from jaxrl._loading import objects
from jaxrl.agents import PPO
from jaxrl.envs import probes

pytestmark = pytest.mark.filterwarnings("ignore:.*was interrupted", "ignore::DeprecationWarning")


def stored(node):
    return json.loads(json.dumps(describe(node), allow_nan=False))


def complaint(record, agent):
    """What `resume` would say."""
    with warnings.catch_warnings(action="error", category=UserWarning):
        try:
            objects.for_resume("agent", record, agent, "The run")
        except (ConfigError, UserWarning) as error:
            return str(error)


def shipped():
    """Each of optax's functions that makes a schedule or an optimiser."""
    found = {}
    for module in optax, optax.schedules, optax.contrib:
        for name, function in inspect.getmembers(module, inspect.isfunction):
            returns = str(inspect.signature(function).return_annotation)
            is_listed = name in ("dog", "dowg", "monitor", "scale_by_factored_rms")  # unannotated
            if name[0] != "_" and ("Transf" in returns or module is optax.schedules or is_listed):
                found[name] = function
    return found


def on_leaves(function):
    return lambda tree, *_: jax.tree.map(function, tree)


SHIPPED = shipped()
OPTIMIZERS = "inner", "tx", "optimizer", "base_optimizer", "fast_optimizer", "adv_optimizer"
FUNCTIONS = "f", "measure", "should_transform_fn", "step_size_fn"
#: Two values for each argument that is not a plain number.
PAIRS = {
    **dict.fromkeys(OPTIMIZERS, (optax.sgd(0.1), optax.sgd(0.1, nesterov=True, momentum=0.5))),
    **dict.fromkeys(FUNCTIONS, (on_leaves(lambda x: x > 2), on_leaves(lambda x: x < 2))),
    **dict.fromkeys(["mask", "freeze_mask"], ({"a": True, "b": False}, {"a": False, "b": True})),
    "boundaries": ([5], [6]),
    "boundaries_and_scales": ({5: 0.5}, {6: 0.5}),
    "cosine_kwargs": [
        [{"init_value": 0, "peak_value": x, "warmup_steps": 2, "decay_steps": 9}] for x in (1, 2)
    ],
    "interpolate_type": ("linear", "cosine"),
    "key": (0, 1),
    "measure_name": ("a", "b"),
    "measures": ({"a": on_leaves(jnp.max)}, {"a": on_leaves(jnp.min)}),
    "param_labels": ({"w": "a"}, {"w": "b"}),
    "schedules": [[optax.constant_schedule(1), optax.constant_schedule(x)] for x in (2, 3)],
    "transforms": [{"a": optax.sgd(0.1), "b": optax.sgd(x)} for x in (0.2, 0.3)],
    "warmup_steps": (3, 4),
}
WRAPPED = {
    "chain": lambda inner: optax.chain(optax.identity(), inner),
    "named_chain": lambda inner: optax.named_chain(("first", inner)),
    "inject_hyperparams": lambda rate: optax.inject_hyperparams(optax.adam)(rate),
    "inject_stateful_hyperparams": lambda rate: optax.inject_stateful_hyperparams(optax.sgd)(rate),
}
#: With the other arguments at their defaults, these make no difference to what optax returns.
UNUSED = {(name, "nesterov") for name in ("sgd", "dpsgd", "rmsprop")}
UNUSED |= {("scale_by_learning_rate", "flip_sign"), ("scale_by_lion", "smooth_beta")}
#: These name weights or entries of the state, and no jaxpr has names.
NAMES = {("partition", "param_labels"), ("multi_transform", "param_labels")}
NAMES |= {("snapshot", "measure_name")}
#: Their updates need more than gradients and plain weights, so only Python's numbers are noticed.
UNTRACED = {"lookahead", "momo", "momo_adam", "polyak_sgd", "reduce_on_plateau", "sophia"}
UNTRACED |= {
    f"scale_by_{x}" for x in ("backtracking_linesearch", "zoom_linesearch", "polyak", "muon")
}


def choices(function, number):
    """Two values for each argument. A description lists no `number` that is NumPy's."""
    for name, parameter in inspect.signature(function).parameters.items():
        default = parameter.default
        if name in PAIRS and (
            default is parameter.empty or name in ("key", "boundaries_and_scales")
        ):
            yield name, PAIRS[name]
        elif default is parameter.empty:
            is_count = any(word in name for word in ("steps", "period", "errors"))
            yield name, (20, 21) if is_count else (number(0.5), number(0.25))
        elif isinstance(default, bool):
            yield name, (default, not default)
        elif isinstance(default, int):
            yield name, (default, default + 1)
        elif isinstance(default, float) and np.isfinite(default):
            yield name, (number(default), number(default * 0.75 or 0.01))


def agent_with(made):
    return PPO(learning_rate=made) if callable(made) else PPO(optimizer=made)


@pytest.mark.parametrize("name", SHIPPED)
def test_every_argument_of_all_that_optax_ships_is_noticed(name):
    function = WRAPPED.get(name, SHIPPED[name])
    pairs = dict(choices(function, float if name in UNTRACED else np.float32))
    defaults = {argument: pair[0] for argument, pair in pairs.items()}
    record = stored(agent_with(function(**defaults)))
    assert complaint(record, agent_with(function(**defaults))) is None
    missed = {
        (name, argument)
        for argument, pair in pairs.items()
        if not complaint(record, agent_with(function(**defaults | {argument: pair[1]})))
    }
    assert missed <= UNUSED | NAMES, missed


def script(code, x):
    """The agent of a script, in which X is a global."""
    names = {
        "__name__": "__main__",
        "X": x,
        "options": types.SimpleNamespace(rate=x, run=object()),
        "PPO": PPO,
    }
    exec(code, names := names | {m.__name__.split(".")[-1]: m for m in (functools, jax, nn, optax)})
    return names["agent"]


CALLABLE = """
class Rate:
    def __init__(self, x): self.x = x
    def __call__(self, count): return self.x / (1 + count)
    def half(self, count): return self.x / 2
"""
SCRIPTS = [
    "agent = PPO(learning_rate=lambda count: X)",
    "agent = PPO(learning_rate=lambda count: options.rate * 0.5**count)",
    "agent = PPO(learning_rate=lambda count: jax.numpy.where(count == 123_456 * X, 0.0, 0.1))",
    "table = jax.numpy.arange(9.0).at[7].set(X)\nagent = PPO(clip=jax.jit(lambda n: table[n]))",
    "def helper(n): return X * n\nagent = PPO(entropy_coef=lambda count: helper(count))",
    "f = lambda n, on=False: X if on else 1.0\nagent = PPO(clip=functools.partial(f, on=True))",
    CALLABLE + "agent = PPO(learning_rate=Rate(X))",
    CALLABLE + "agent = PPO(learning_rate=Rate(X).half)",
    CALLABLE + "agent = PPO(optimizer=optax.inject_hyperparams(optax.sgd)(Rate(X)))",
    "del __name__\nagent = PPO(activation=lambda x: jax.nn.gelu(x) * X)",
    "agent = PPO(surrogate=lambda ratio, advantage, clip: (ratio * advantage).mean() - X * clip)",
    "agent = PPO(optimizer=lambda rate: optax.adamw(rate, weight_decay=options.rate))",
    "agent = PPO(optimizer=lambda rate: optax.adam(X * rate))",
    "agent = PPO(optimizer=lambda rate: optax.MultiSteps(optax.adam(rate), X))",
    "agent = PPO(optimizer=optax.MultiSteps(optax.adam(0.1), X).gradient_transformation())",
    "agent = PPO(optimizer=optax.adam(optax.exponential_decay(0.1, X, 0.5)))",
    "mask = lambda p: jax.tree.map(lambda x: x.ndim >= X, p)\n"
    "agent = PPO(optimizer=functools.partial(optax.adamw, mask=mask))",
    "parts = {'a': optax.adam(optax.linear_schedule(X, 0, 9)), 'c': optax.sgd(0.1)}\n"
    "both = optax.partition(parts, {'actor': 'a', 'critic': 'c'})\n"
    "agent = PPO(optimizer=lambda rate: optax.chain(optax.clip(1), both))",
    "agent = PPO(activation=lambda x: jax.nn.relu(jax.pure_callback(abs, x, x)) * X)",
]


@pytest.mark.parametrize("code", SCRIPTS)
def test_a_function_of_your_own_is_noticed(code):
    record = stored(script(code, 2))
    assert complaint(record, script(code, 2)) is None
    assert complaint(record, script(code, 3))


@pytest.mark.parametrize(
    "code",
    [
        "agent = PPO(learning_rate=lambda count: X + count)",
        "add = lambda x, y: x + y\n"
        "agent = PPO(optimizer=optax.stateless(lambda *trees: jax.tree.map(add, *trees)))",
    ],
)
def test_an_edited_formula_is_noticed(code):
    assert "another agent." in complaint(stored(script(code, 2)), script(code.replace("+", "-"), 2))


def test_a_keyword_that_only_one_env_was_given_is_noticed():
    plain, light = (jaxrl.envs.make("gymnasium/Pendulum-v1", **more) for more in ({}, {"g": 3.0}))
    for old, new in (plain, light), (light, plain):
        with pytest.warns(UserWarning, match=r"another env\.g"):
            objects.for_resume("env", stored(old), new, "The run")


def test_an_envs_function_is_noticed():
    def guided(x):
        weights = np.full(4, x, np.float32)
        return jaxrl.envs.jump_start(jaxrl.envs.make("CartPole-v1"), lambda obs: obs @ weights > 0)

    def rewarded(x):
        def reward(prompt, completion):
            return (x * jnp.arange(4))[completion].sum()

        return jaxrl.envs.from_prompts([[1]], reward, vocab_size=4, completion_length=2)

    for make in guided, rewarded:
        assert complaint(stored(make(2)), make(2)) is None
        assert "was trained with another" in complaint(stored(make(2)), make(3))


def test_a_function_that_does_not_trace_is_known_by_its_name():
    code = "def mask(p): return {'actor': X > 2, 'critic': p['critic'] is None}\n"
    code += "agent = PPO(optimizer=optax.masked(optax.sgd(0.1), mask))"
    assert complaint(stored(script(code, 2)), script(code, 3)) is None
    code = "def first(x): return x['actor']\nagent = PPO(activation=first)"
    renamed = script(code.replace("first", "second"), 2)
    assert "first and is now your own second" in complaint(stored(script(code, 2)), renamed)


def test_under_other_versions_a_jaxpr_is_not_compared():
    record = stored(script(SCRIPTS[1], 2))
    record["traced"]["learning_rate"]["jaxpr"]["versions"]["jax"] = "0.0.1"
    assert complaint(record, script(SCRIPTS[1], 3)) is None


def test_neither_the_precision_nor_the_caches_change_a_description(no_compiling):
    agent = PPO(activation=lambda x: nn.gelu(x) * (x @ x), optimizer=optax.adamw(0.1))
    with no_compiling():
        record = stored(agent)
    jax.clear_caches()
    with jax.default_matmul_precision("bfloat16"):
        assert stored(agent) == record


@pytest.mark.parametrize("code", SCRIPTS)
def test_a_fingerprint_of_an_earlier_release_gives_no_warning(code):
    def as_released(node):
        if node.pop("jaxpr", None) and not node["traced"]:
            node["fingerprint"] = {"exact": "0", "numbers": "0", "versions": {}}
        return node

    record = json.loads(json.dumps(stored(script(code, 2))), object_hook=as_released)
    assert complaint(record, script(code, 2)) is None


@pytest.mark.full
def test_another_process_gives_the_same_descriptions(python):
    code = "import json, test_descriptions as t\n"
    code += "print(json.dumps([t.stored(t.script(code, 2)) for code in t.SCRIPTS]))"
    path = f"{ROOT}:{ROOT}/tests:{ROOT}/tests/storage"
    records = json.loads(python("-c", code, PYTHONPATH=path).stdout)
    assert records == [stored(script(code, 2)) for code in SCRIPTS]


def test_a_schedule_of_format_version_1_is_known_by_its_numbers():
    numbers = {"boundaries_and_scales/1": 0.1, "init_value": 0.001}
    function = {"type": "schedule", "own": True, "traced": {}, "static": numbers}
    static = {"function": function, "args": [], "keywords": {"dict": {}}}
    record = stored(PPO())
    record["traced"]["learning_rate"] = function | {"type": "Partial", "static": static}

    def said(*arguments):
        return complaint(record, agent_with(optax.piecewise_constant_schedule(*arguments)))

    assert said(1e-3, {1: 0.1}) is None
    assert "init_value was 0.001 and is now 0.01" in said(1e-2, {1: 0.1})
    assert "another agent.learning_rate" in said(1e-3, {1000: 0.9})


def test_nothing_fails_a_description_and_no_simulator_is_started():
    class Touchy:
        def __getattr__(self, name):
            raise RuntimeError(name)

    @dataclasses.dataclass
    class Unset:
        late: int = dataclasses.field(init=False)

    loop = []
    loop += [loop, loop]
    for odd in Touchy(), Unset(), loop, np.zeros((0, 3)), np.longdouble(1), np.array([Touchy]):
        assert stored({"odd": odd, "next": 1})["dict"]["next"] == 1
    assert stored(1j) != stored(2j)

    import gymnasium

    counts = []
    env = jaxrl.envs.from_gymnasium(
        lambda count: counts.append(count) or gymnasium.make_vec("CartPole-v1", count)
    )
    counts.clear()
    describe(env)
    assert not counts


def test_labels_tell_schedules_apart():
    def named(*values):
        return [row["rate"] for row in labels.plain([describe({"rate": x}) for x in values])]

    decays = [optax.exponential_decay(1e-3, 100, rate) for rate in (0.5, 0.9)]
    assert named(*decays) == ["schedule(decay_rate=0.5)", "schedule(decay_rate=0.9)"]
    first, second = (lambda count: 0.1), (lambda count: 0.2)
    assert named(first, second) == ["<lambda> #1", "<lambda> #2"]


def test_load_and_resume_warn_of_a_changed_function(tmp_path):
    class Scheduled(Fixed):
        rate: object = None

    def grid(boundary):
        return {"rate": [lambda count: count > boundary]}

    agent, env = Scheduled(rate=optax.exponential_decay(1, 9, 0.5)), probes.Constant()
    sweep = jaxrl.sweep(agent, env, grid=grid(1), steps=8, out=tmp_path, callback=stop_at(4))
    assert "<lambda>" in repr(sweep)
    with warnings.catch_warnings(action="error", category=UserWarning):
        jaxrl.load(tmp_path, agent=agent, grid=grid(1))
    for function in jaxrl.load, jaxrl.resume:
        with pytest.warns(UserWarning, match=r"another configs\.0\.rate"):
            function(tmp_path, agent=agent, grid=grid(2))
