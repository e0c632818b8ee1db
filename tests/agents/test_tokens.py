"""Language models: sampling, adapters, prompts, and the objectives of TokenGRPO."""

import os
import runpy

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import ROOT, assert_close, identical, matrix, same_result, stop_at

import jaxrl
from jaxrl import ConfigError, agents, envs
from jaxrl._loop.problem import Problem
from jaxrl._parallel.population import Population
from jaxrl._storage.checkpoints import Series
from jaxrl._utils import leaves
from jaxrl.agents.on_policy.token_grpo import OBJECTIVES
from jaxrl.parts.tokens import LanguageModel
from jaxrl.parts.transformers import Transformer
from jaxrl.sources import Episodes

KEY = jax.random.key(0)
PROMPTS = jnp.array([[3, -1, -1], [4, 1, 5], [9, 2, -1], [6, -1, -1]])
SMALL = {"hidden_sizes": (8,), "num_envs": 4, "group_size": 2, "num_minibatches": 1}


class OfFlax(nn.Module):
    """Flax's own attention, whose cache takes one token a call."""

    @nn.compact
    def __call__(self, tokens, decode=False):
        x, mask = nn.Embed(13, 8)(tokens), None if decode else nn.make_causal_mask(tokens)
        return nn.Dense(13)(x + nn.SelfAttention(2, decode=decode)(x, mask=mask))


class WithNoCache(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        return nn.Dense(13)(jnp.cumsum(nn.Embed(13, 8)(tokens), axis=1))


MODULES = {"ours": Transformer(13, 12, 8, 2, 2), "flax": OfFlax(), "plain": WithNoCache()}


def adapted(module):
    model = LanguageModel.of(module, None, KEY, 13)
    adapters = model.init_adapters(KEY, 2)
    return model._replace(adapters=jax.tree.map(lambda x: x + 0.1, adapters))


@pytest.mark.parametrize("name", matrix(MODULES, ["ours", "flax"]))
def test_neither_the_cache_nor_padding_changes_a_completion(name):
    @jax.jit
    def outputs(key):
        model, wider = (
            adapted(MODULES[name]),
            jnp.pad(PROMPTS, [(0, 0), (0, 3)], constant_values=-1),
        )
        ways = [(PROMPTS, True), (PROMPTS, False), (wider, True)]
        drawn = [model.generate(prompt, 5, key, use_cache=cached) for prompt, cached in ways]
        alone = model.log_probs(PROMPTS[:1, :1], drawn[0][:1])
        return drawn, [model.log_probs(x, drawn[0]) for x in (PROMPTS, wider)], alone

    drawn, log_probs, alone = outputs(KEY)
    assert identical(drawn[:2], drawn[1:])
    assert not identical(drawn, outputs(jax.random.key(1))[0])
    assert_close((log_probs[0], log_probs[0][:1]), (log_probs[1], alone))


def test_completions_are_drawn_as_often_as_their_log_probs_say():
    @jax.jit
    def outputs():
        model, prompts = adapted(MODULES["ours"]), jnp.tile(PROMPTS[2], (20_000, 1))
        every = jnp.stack(jnp.divmod(jnp.arange(169), 13), axis=1)
        chances = jnp.exp(model.log_probs(prompts[:169], every, 0.5).sum(axis=1))
        return model.generate(prompts, 2, KEY, 0.5) @ jnp.array([13, 1]), chances

    drawn, chances = outputs()
    assert chances.sum() == pytest.approx(1, abs=1e-4)
    np.testing.assert_allclose(np.bincount(drawn, minlength=169) / 20_000, chances, atol=0.012)


@pytest.mark.parametrize("name", ["ours", "flax"])
def test_adapters_start_as_no_change_and_equal_merged_weights(name):
    @jax.jit
    def outputs():
        model, completion = adapted(MODULES[name]), PROMPTS.clip(0)
        merged = {}
        for layer, pair in model.adapters.items():
            path = f"{layer.replace('.', '/')}/kernel"
            kernel = leaves.named(model.params)[path]
            merged[path] = kernel + (pair["down"] @ pair["up"]).reshape(kernel.shape)
        plain = model._replace(adapters=None)
        models = model, plain._replace(params=leaves.with_leaves(model.params, merged))
        models += plain, plain._replace(adapters=plain.init_adapters(KEY, 2))
        return [each.log_probs(PROMPTS, completion) for each in models]

    with_adapters, merged, plain, fresh = outputs()
    assert_close((with_adapters, plain), (merged, fresh), atol=1e-4)
    assert np.abs(with_adapters - plain).max() > 0.01


def gradient_of(rewards, completions=None, **fields):
    """With SGD at a rate of 1. Token 12 ends a completion, so they have 1, 2, 4 and 4 tokens."""
    agent = agents.TokenGRPO(
        **SMALL, optimizer="sgd", learning_rate=1, max_grad_norm=None, **fields
    )
    spec = jaxrl.Spec.of(envs.make("tokens/add"))
    default = [[12, 12, 12, 12], [1, 12, 12, 12], [1, 2, 3, 12], [4, 5, 6, 7]]
    action = jnp.array(completions or default)
    obs = {"prompt": PROMPTS[:, None], "eos_token": jnp.full((4, 1), 12)}
    reward = jnp.array(rewards, jnp.float32)[:, None]
    running = jnp.ones((4, 1), bool)
    batch = Episodes(obs=obs, action=action[:, None], reward=reward, running=running, greedy=())

    @jax.jit
    def change(state):
        after = agent.update(state, batch, KEY, jaxrl.Clock(0, 9))[0]
        return jax.tree.map(jnp.subtract, after.params, state.params)

    def wanted(weights):
        def objective(params):
            log_probs = agent.model(params, spec).log_probs(PROMPTS, action)
            counts = jnp.arange(4)[None] < jnp.array([1, 2, 4, 4])[:, None]
            return ((log_probs * counts).sum(axis=1) * jnp.array(weights)).mean()

        return jax.jit(lambda: jax.grad(objective)(agent.init(KEY, spec).params))()

    return change(jax.jit(agent.init, static_argnums=1)(KEY, spec)), wanted


# For the rewards (1, 0) and (0, 4): each sequence's advantage, over what its tokens are divided by.
WEIGHTS = {
    "grpo": [1 / 1, -1 / 2, -1 / 4, 1 / 4],
    "gspo": [1 / 1, -1 / 2, -1 / 4, 1 / 4],
    "dapo": [x / 2.75 for x in (1, -1, -1, 1)],
    "dr_grpo": [x / 4 for x in (0.5, -0.5, -2, 2)],
    "gigpo": [0.5 / 1, -0.5 / 2, -2 / 4, 2 / 4],  # No two prompts are alike.
    "rloo": [x / 4 for x in (1, -1, -4, 4)],
}


@pytest.mark.parametrize("objective", matrix(OBJECTIVES, ["gspo", "dapo"]))
def test_the_first_step_is_the_papers_policy_gradient(objective):
    found, wanted = gradient_of([1, 0, 0, 4], objective=objective)
    assert_close(found, wanted(WEIGHTS[objective]), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("objective", matrix(OBJECTIVES, ["grpo"]))
def test_groups_of_equal_rewards_give_no_gradient(objective):
    found = gradient_of([0.1, 0.1, 7.3, 7.3], objective=objective, epochs=2)[0]
    assert not any(x.any() for x in jax.tree.leaves(found))


@pytest.mark.full
def test_what_follows_the_end_of_a_completion_changes_nothing():
    other = [[12, 3, 3, 3], [1, 12, 0, 12], [1, 2, 3, 12], [4, 5, 6, 7]]
    assert_close(gradient_of([1, 0, 0, 4], other)[0], gradient_of([1, 0, 0, 4])[0])


def test_the_clip_range_and_the_kl_term():
    spec, one = jaxrl.Spec.of(envs.make("tokens/add")), jnp.ones((1, 1))
    base = agents.TokenGRPO(**SMALL, objective="dapo")
    state = jax.jit(base.init, static_argnums=1)(KEY, spec).replace(cloning=False)
    row = agents.on_policy.token_grpo.Sample(PROMPTS[:1], jnp.array([[5]]), one > 0, one, one[0])

    @jax.jit
    def losses():
        now = base.log_probs(base.model(state.params, spec), row)
        rows = [row._replace(log_prob=now - jnp.log(r), advantage=a * one[0]) for r, a in cases]
        uniform = base.replace(pretrained=jax.tree.map(jnp.zeros_like, state.params), kl_coef=2)
        with_kl = uniform.loss(state.params, state, row._replace(advantage=0 * one[0]))[0]
        return [base.loss(state.params, state, each)[0] for each in rows], with_kl, now

    cases = (2, 1), (0.5, -1), (2, -1)
    found, with_kl, now = losses()
    np.testing.assert_allclose(found, [-1.28, 0.8, 2], rtol=1e-5)
    x = 1 / 13 / np.exp(now.item())
    assert with_kl == pytest.approx(2 * (x - np.log(x) - 1), rel=1e-3)


@pytest.mark.parametrize(
    ("name", "prompt", "answer"),
    [
        ("reverse", [0, 1, 2, 3, 11], [3, 2, 1, 0, 12]),
        ("add", [9, 9, 10, 7, 11, -1], [1, 0, 6, 12]),
    ],
)
def test_the_tasks(name, prompt, answer):
    train, test = (envs.make(f"tokens/{name}", split=split) for split in ("train", "test"))
    seen, unseen = ({tuple(row) for row in env.prompts.tolist()} for env in (train, test))
    assert (len(seen), len(unseen), len(seen | unseen)) == (9000, 1000, 10_000)
    env = train if tuple(prompt) in seen else test
    row = env.prompts.tolist().index(prompt)
    assert env.info(row, None, row)["answer"].tolist() == answer
    tries = answer, [*answer[:-1], 0], [*answer[:-2], 12, 12]
    assert [env.step(KEY, row, jnp.array(x))[2] for x in tries] == [1, 0, 0]


def test_a_reward_in_python_gets_lists_with_no_padding_and_serves_a_sweep():
    def in_python(prompt, completion):
        assert prompt in ([1, 2], [3])
        assert 0 not in completion
        return sum(prompt) + len(completion) / 4

    def in_jax(prompt, completion):
        return prompt.clip(0).sum() + (completion >= 0).sum() / 4

    def swept(reward):
        sizes = {"vocab_size": 4, "completion_length": 3, "eos_token": 0}
        env = envs.from_prompts([[1, 2], [3]], reward, **sizes, in_python=reward is in_python)
        return jaxrl.sweep(agents.TokenGRPO(**SMALL), env, steps=12, seeds=3, num_evals=1)

    first, second = swept(in_python), swept(in_jax)
    assert_close((first.returns, first.metrics), (second.returns, second.metrics))


def with_adapters():
    module = Transformer(13, 12, 48, 1, 2)
    params = jax.device_get(jax.jit(lambda: LanguageModel.of(module, None, KEY, 13).params)())
    return agents.TokenGRPO(**SMALL, network=module, pretrained=params, lora_rank=2, kl_coef=0.1)


def test_frozen_weights_are_neither_copied_for_members_nor_stored(tmp_path):
    agent = with_adapters()
    env = envs.from_prompts([[1]], lambda _, x: x[0], vocab_size=13, completion_length=2)
    members = [Problem.unprepared(agent.replace(kl_coef=x), env, None, None) for x in (0.1, 0.2)]
    population = Population.of(members, [0, 1], jax.devices()[:1])
    assert all(x.shape == (2,) for x in jax.tree.leaves(population.batched))

    with pytest.warns(UserWarning, match="interrupted"):
        jaxrl.train(agent, env, steps=16, out=tmp_path, callback=stop_at(8))
    stored = Series(tmp_path / "checkpoints").latest().arrays
    assert sum(x.size for x in stored.values()) * 4 < leaves.size_in_bytes(agent.pretrained) / 3
    with pytest.raises(ConfigError, match="Pass it back as agent="):
        jaxrl.resume(tmp_path, env=env)
    run = jaxrl.resume(tmp_path, agent=agent, env=env)
    assert same_result(run, jaxrl.train(agent, env, steps=16))
    assert abs(run.metrics["kl"][0]) < 1e-12 < run.metrics["kl"][-1]

    run.policy.save(tmp_path / "policy.npz")
    other = agent.replace(pretrained=jax.tree.map(lambda x: 2 * x, agent.pretrained))
    with pytest.raises(ConfigError, match="opens only with what it was trained with"):
        jaxrl.load_policy(tmp_path / "policy.npz", agent=other)


LONG = {"prompts": [[1] * 11], "answers": [[1, 1, 1]], "vocab_size": 13, "completion_length": 3}


@pytest.mark.parametrize(
    ("fields", "changes", "message"),
    [
        ({"network": MODULES["ours"]}, {}, "prompt of 11 tokens .* context_length of 12"),
        ({"network": OfFlax()}, {"vocab_size": 9}, r"logits of shape \(1, 1, 9\)"),
        ({"pretrained": {"x": np.ones(2)}}, {}, "pretrained params do not fit Transformer"),
        ({"kl_coef": 0.1}, {}, "kl_coef needs frozen weights"),
        ({"objective": "ppo"}, {}, "objective='ppo' must be 'grpo' or"),
        ({"cloning_until": 0.1}, {"answers": None, "reward": lambda *_: 0}, "needs answers"),
        ({}, {"answers": None}, "a reward function, or answers"),
        ({}, {"prompts": [[1, 13]]}, r"prompts\[0\] has ids outside 0 to 12"),
        ({}, {"prompts": ["text"]}, "must be a list of one token id or more"),
        ({}, {"prompts": [[1], [2]]}, "2 prompts, but 1 answers"),
        ({}, {"answers": [[1] * 4]}, "longer than completion_length=3"),
        ({}, {"answers": [[1]]}, "must have exactly completion_length=3"),
        ({}, {"eos_token": 1}, "must not hold eos_token"),
    ],
)
def test_bad_input(fields, changes, message):
    with pytest.raises(ConfigError, match=message):
        jaxrl.train(
            agents.TokenGRPO(**SMALL | fields), envs.from_prompts(**LONG | changes), steps=4
        )


@pytest.mark.full
def test_distilgpt2_gives_the_logits_of_its_reference():
    """The values are from transformers 5.27.1, with PyTorch."""
    from huggingface_hub.errors import LocalEntryNotFoundError

    try:
        script = runpy.run_path(os.fspath(ROOT / "scripts" / "language_model.py"))
        module, params, tokenizer = script["load"](script["MODEL"])
    except LocalEntryNotFoundError:
        pytest.skip("the Hugging Face hub cannot be reached")
    prompt = jnp.array([tokenizer.encode("The capital of France is").ids])
    wanted = [
        [-31.6921, -28.7903, -36.0154, -31.2937],
        [-38.7908, -36.8468, -38.9551, -40.0508],
        [-53.4945, -41.7241, -44.4929, -54.2779],
        [-53.6018, -53.6249, -58.2528, -55.6209],
        [-67.0324, -57.3821, -61.1341, -68.7572],
    ]
    with jax.default_matmul_precision("highest"):
        logits = np.asarray(module.apply({"params": params}, prompt))
        completion = LanguageModel(module, params).generate(prompt, 6)
    np.testing.assert_allclose(logits[0][:, [0, 262, 6342, 50256]], wanted, atol=1e-3)
    assert completion.tolist() == [[262, 3139, 286, 262, 4141, 2066]]


@pytest.mark.parametrize(
    ("objective", "weight", "wanted"),
    [
        ("dr_grpo", 1, [[0.5] * 3, [-0.5] * 2]),
        ("gigpo", 0, [[0.5] * 3, [-0.5] * 2]),
        # The returns-to-go at prompt 7 are 0.25, 0.5 and 0. The other two prompts stand alone.
        ("gigpo", 2, [[0.5, 1, 0.5], [-1, -0.5]]),
    ],
)
def test_a_turn_is_weighed_against_those_of_its_group_that_look_alike(objective, weight, wanted):
    agent = agents.TokenGRPO(**SMALL, objective=objective, step_weight=weight, gamma=0.5)
    seen = np.array([[7, 7, 3], [7, 4, 3], [7, 7, 7], [7, 7, 7]])[:, :, None]
    reward, running = np.zeros((4, 3), "f"), np.ones((4, 3), bool)
    reward[0, 2], running[1, 2] = 1, False
    batch = Episodes(obs={"prompt": seen}, action=(), reward=reward, running=running, greedy=())
    history = np.arange(12).reshape(4, 3, 1)
    for each in batch, batch.replace(obs={"prompt": history}, info={"anchor": seen}):
        found = jax.jit(agent.advantages)(each)
        assert_close((found[0], found[1, :2], found[2:]), (*map(np.array, wanted), reward[2:]))


@pytest.mark.parametrize(("baseline", "wanted"), [("grpo", [-1, 1, 0, 0]), ("rloo", [-4, 4, 0, 0])])
def test_a_step_advantage_has_the_groups_baseline(baseline, wanted):
    returns, anchor = np.array([[1.0, 5, 9, 2]]), np.array([[[0, 1], [0, 1], [0, 2], [0, 1]]])
    found = jaxrl.parts.losses.step_advantage(
        returns, anchor, np.array([[1, 1, 1, 0]]) > 0, baseline
    )
    assert_close(found[0], np.array(wanted))


def test_the_maze_pays_only_at_its_centre():
    moves = {(0, 0): 8, (0, 1): 8, (0, 2): 6, (1, 2): 6}

    def follow(obs):
        return sum(x * (obs["prompt"] == jnp.array(cell)).all() for cell, x in moves.items())[None]

    found = jaxrl.evaluate(follow, envs.make("tokens/maze"), episodes=200, info=True)
    ends = set(zip(found["length"].tolist(), found["return"].tolist(), strict=True))
    assert ends == {(1, 1), (2, 1), (3, 1), (4, 1), (20, 0)}
