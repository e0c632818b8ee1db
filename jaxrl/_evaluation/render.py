"""Records one episode to watch."""

import base64
import dataclasses
import html
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl._compile import tracing
from jaxrl._core import Env, HostEnv, multi_agent
from jaxrl._core.checks import check_seed
from jaxrl._core.env import last_reward, reset_batch, step_batch
from jaxrl._core.env_check import check_traced
from jaxrl._evaluation import video
from jaxrl._evaluation.evaluate import act, first_memory
from jaxrl._policy.checks import check_policy
from jaxrl._policy.policy import Policy
from jaxrl._utils import files, leaves
from jaxrl._utils.errors import ConfigError, whole
from jaxrl._utils.files import PathLike

_Moment = tuple[Any, Any]  # an observation and a state


@dataclasses.dataclass(frozen=True, repr=False)
class Recording:
    """One episode as a GIF, an MP4 or a web page. A notebook plays it."""

    episode_return: float
    steps: int
    suffix: str  # ".gif", ".mp4" or ".html"
    _content: bytes
    # For another format, which is drawn again: the frames would take gigabytes.
    _env: Env = dataclasses.field(compare=False)
    _moments: list[_Moment] = dataclasses.field(compare=False)

    def save(self, path: PathLike) -> None:
        """In the format that the suffix names."""
        file, suffix = _checked_path(path, self._env)
        is_encoded = suffix == self.suffix
        content = self._content if is_encoded else _encoded(self._env, self._moments, suffix)
        with files.replacing(file) as partial:
            partial.write_bytes(content)

    def __repr__(self) -> str:
        return f"Recording({self.steps:,} steps, return {self.episode_return:.4g}, {self.suffix})"

    def _repr_html_(self) -> str:
        if self.suffix == ".html":
            page = html.escape(self._content.decode())
            return f'<iframe srcdoc="{page}" width="100%" height="500" style="border:0"></iframe>'
        data = base64.b64encode(self._content).decode()
        if self.suffix == ".mp4":
            return (
                f'<video controls loop title="{self!r}" src="data:video/mp4;base64,{data}"></video>'
            )
        return f'<img alt="{self!r}" src="data:image/gif;base64,{data}">'


def render(
    policy: Policy, env: Env, path: PathLike | None = None, *, seed: int = 0, max_steps: int = 1000
) -> Recording:
    """Play one greedy episode: that of `evaluate(policy, env, episodes=1, seed=seed)`.

    It is a GIF, or for Brax a page with its 3D viewer, which loads scripts from the internet. A
    `path` that ends in .mp4 gives a video, which needs the extra `video`.

    >>> recording = jaxrl.render(run.policy, env, "cartpole.gif")
    >>> recording.save("cartpole.mp4")
    """
    tracing.afresh()
    check_traced(env)
    if isinstance(env, HostEnv):
        raise ConfigError(f"{env.name} is not written in JAX. Use Gymnasium's RecordVideo for it.")
    suffix = suffix_for(env) if path is None else _checked_path(path, env)[1]
    key = jax.random.key(check_seed(seed))
    limit = whole("max_steps", max_steps)
    moments: list[_Moment] = []
    total = 0.0
    for obs, state, reward in _episode(check_policy(policy, env), env, key, limit):
        if not moments and suffix != ".html":
            _picture(env, obs, state)  # An env that cannot draw says so before any step.
        total += reward
        moments.append((obs, state))
    content = _encoded(env, moments, suffix)
    recording = Recording(total, len(moments) - 1, suffix, content, env, moments)
    if path is not None:
        recording.save(path)
    return recording


def suffix_for(env: Env) -> str:
    return ".html" if env._has_viewer else ".gif"


def _episode(policy: Any, env: Env, key: jax.Array, limit: int) -> Iterator[tuple[Any, Any, float]]:
    def on_host(tree: Any) -> Any:
        return jax.tree.map(lambda x: x[0] if leaves.is_key(x) else np.asarray(x)[0], tree)

    reset_key, step_key = jax.random.split(key)
    obs, state = _reset(env, jax.random.split(reset_key, 1))
    memory = first_memory(policy, env._agents or 1)
    yield on_host(obs), on_host(state), 0.0
    for elapsed in range(limit):
        memory, (obs, state, reward, *ends) = _step(
            policy, env, step_key, elapsed, memory, obs, state
        )
        yield on_host(obs), on_host(state), float(on_host(reward))
        if any(on_host(ends)):
            return


_reset = tracing.jit(reset_batch)


@tracing.jit
def _step(policy: Any, env: Env, key: Any, elapsed: Any, memory: Any, obs: Any, state: Any) -> Any:
    action, memory = act(policy, env.action_space, env._agents, memory, obs)
    keys = jax.random.split(jax.random.fold_in(key, elapsed), 1)
    obs, state, reward, *ends = step_batch(env, keys, state, action, jnp.int32(elapsed))
    reward = multi_agent.team_reward(env._agents, reward)
    return memory, (obs, state, last_reward(reward, obs, ends[0] | ends[1]), *ends)


def _picture(env: Env, obs: Any, state: Any) -> np.ndarray:
    pixels = np.asarray(env.render(obs, state))
    if pixels.dtype != np.uint8 or pixels.ndim != 3 or pixels.shape[2] != 3:
        raise ConfigError(
            f"{env.name}.render gave {pixels.dtype}{list(pixels.shape)}, but a picture is "
            "uint8[height, width, 3]."
        )
    return pixels


def _encoded(env: Env, moments: list[_Moment], suffix: str) -> bytes:
    if suffix == ".html":
        return env._viewer(moments).encode()
    seconds = env._frame_seconds
    stride = math.ceil(round(video.SHORTEST_FRAME / seconds, 3))
    shown = [*moments[:-1:stride], moments[-1]]
    encode = video.mp4 if suffix == ".mp4" else video.gif
    return encode((_picture(env, *moment) for moment in shown), stride * seconds)


def _checked_path(path: PathLike, env: Env) -> tuple[Path, str]:
    file = files.as_path("path", path)
    suffix = file.suffix.lower()
    known = dict.fromkeys([suffix_for(env), ".gif", ".mp4"])
    if suffix not in known or not file.parent.is_dir():
        raise ConfigError(
            f"{file} must end in {' or '.join(known)}, and be in a folder that exists."
        )
    if suffix == ".mp4":
        video.import_av()
    return file, suffix
