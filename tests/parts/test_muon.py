import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, small

import jaxrl
from jaxrl.envs import probes
from jaxrl.parts import optimizers

RNG = np.random.default_rng(0)


def first_step(grads, max_grad_norm=None):
    optimizer = optimizers.build("muon", 1.0, max_grad_norm)
    return jax.jit(optimizer.update)(grads, optimizer.init(grads))[0]


@pytest.mark.parametrize(
    ("shape", "matrices"),
    [
        ((24, 6), (1, 24, 6)),
        ((6, 24), (1, 6, 24)),
        ((2, 24, 6), (2, 24, 6)),
        ((3, 3, 2, 4), (1, 18, 4)),
        ((2, 3, 3, 2, 4), (2, 18, 4)),
    ],
)
def test_a_matrix_steps_along_its_orthogonal_factor(shape, matrices):
    grad = RNG.normal(size=shape).astype("f")
    u, _, v = np.linalg.svd(grad.reshape(matrices), full_matrices=False)
    scale = max(1, matrices[2] / matrices[1]) ** 0.5
    found = first_step({"kernel": grad})["kernel"].reshape(matrices)
    np.testing.assert_allclose(found / scale, -u @ v, atol=0.02)


def test_vectors_take_nesterovs_step_after_clipping_and_zero_stays_zero():
    grads = {"bias": jnp.array([[3.0, 0], [0, 0]]), "log_std": jnp.array([4.0])}
    grads |= {"kernel": jnp.zeros((2, 2))}
    assert_close(first_step(grads, 1.0), jax.tree.map(lambda x: -1.95 * x / 5, grads))


@pytest.mark.full
@pytest.mark.parametrize("name", ["ppo", "sac"])
def test_muon_learns(name):
    agent = small(name, optimizer="muon", learning_rate=0.01, learning_rate_decay=1)
    assert jaxrl.train(agent, probes.Match(), steps=20_000).returns[-1] > 0.95
