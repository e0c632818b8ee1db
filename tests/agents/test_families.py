"""What the conformance suite asks of an agent, for methods that need an env of their kind."""

import functools

import jax
import pytest
from families import FAMILIES, family
from helpers import as_on_an_accelerator, assert_close, matrix, same_result, stop_at

import jaxrl


@pytest.mark.parametrize("name", matrix(FAMILIES, ["plr"]))
def test_a_run_resumes_exactly(name, tmp_path):
    agent, env, data, steps = family(name)
    train = functools.partial(jaxrl.train, agent, env, data=data, steps=steps, num_evals=2)
    with pytest.warns(UserWarning, match="interrupted"):
        train(out=tmp_path, callback=stop_at(steps // 2))
    assert same_result(jaxrl.resume(tmp_path, data=data), train())


@pytest.mark.full
@pytest.mark.parametrize("name", FAMILIES)
def test_a_member_of_an_accelerators_sweep_is_its_solo_run_on_a_cpu(name):
    agent, env, data, steps = family(name)
    options = {"data": data, "steps": steps // 2, "num_evals": 1}
    with as_on_an_accelerator():
        sweep = jaxrl.sweep(agent, env, grid={"gamma": [0.9, 0.5]}, seeds=[3, 4], **options)
    solo = jaxrl.train(agent.replace(gamma=0.5), env, seed=3, **options)
    assert_close(sweep.run(1, 3).state.agent.params, solo.state.agent.params, atol=1e-4)


@pytest.mark.full
@pytest.mark.parametrize("name", FAMILIES)
def test_no_key_is_used_twice(name):
    agent, env, data, steps = family(name)
    with jax.debug_key_reuse(True):
        found = jaxrl.make_train(env, steps=steps, num_evals=1)(agent, jax.random.key(0), data)
    assert found.returns.shape == (1,)
