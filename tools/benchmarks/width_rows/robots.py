"""Rows of a robot's MJCF file, and of videos."""

import importlib.resources

import jax
import numpy as np

import jaxrl
from jaxrl import envs
from width_rows.common import Sides, row
from width_rows.plain import timed

_BARE = "A jitted scan of `mjx.step`"
_STEPS = 25
_SUBSTEPS = 4


@row("mjcf-large", "The same, 512 envs", _BARE, 512)
@row("mjcf", "`from_mjcf`, 25 actions of 8 randomised hoppers", _BARE, 8)
def _stepping(count: int) -> Sides:
    from mujoco import mjx

    hopper = envs.from_mjcf(
        importlib.resources.files("brax") / "envs" / "assets" / "hopper.xml",
        reward=lambda data, action: data.qvel[0],
        terminated=lambda data: data.xpos[1, 2] < 0.7,
        substeps=_SUBSTEPS,
    )
    env = envs.randomize(hopper, mass_scale=(0.9, 1.1), friction_scale=(0.9, 1.1))
    model = hopper.unwrapped.mjx_model

    def ours(key: jax.Array, actions: jax.Array) -> jax.Array:
        def step(state: object, action: jax.Array) -> tuple[object, jax.Array]:
            obs, state, reward, terminated, _ = env.step(key, state, action)
            return state, obs.sum() + reward + terminated

        return jax.lax.scan(step, env.reset(key)[1], actions)[1]

    def bare(key: jax.Array, actions: jax.Array) -> jax.Array:
        def step(data: mjx.Data, action: jax.Array) -> tuple[mjx.Data, jax.Array]:
            data = mjx.step(model, data.replace(ctrl=action))
            return data, data.qvel[0]

        return jax.lax.scan(step, hopper.unwrapped.mjx_data, actions.repeat(_SUBSTEPS, axis=0))[1]

    keys = jax.random.split(jax.random.key(0), count)
    actions = jax.random.uniform(keys[0], (count, _STEPS, 3), minval=-1)
    first, second = (jax.jit(jax.vmap(side)) for side in (ours, bare))
    return timed(lambda: first(keys, actions)), timed(lambda: second(keys, actions))


@row("mp4-large", "The same, 500 frames of 640x480", "PyAV", 500, (480, 640))
@row("mp4", "`Recording.save`, an MP4 of 50 frames of 320x240", "PyAV", 50, (240, 320))
def _video(count: int, size: tuple[int, int]) -> Sides:
    import av

    tiles = np.random.default_rng(0).integers(0, 256, (size[0] // 16, size[1] // 16, 3), np.uint8)
    picture = tiles.repeat(16, axis=0).repeat(16, axis=1)

    class Scrolling(envs.Wrapper):
        def render(self, obs: np.ndarray, state: object) -> np.ndarray:
            return np.roll(picture, state.time, axis=1)

    env = Scrolling(env=envs.make("Pendulum-v1", max_episode_steps=count - 1))
    recording = jaxrl.render(lambda obs: obs[:1], env)

    def bare() -> None:
        with av.open("bare.mp4", "w") as container:
            stream = container.add_stream("libx264", 20, {"preset": "veryfast", "crf": "20"})
            stream.height, stream.width = size
            for time in range(count):
                frame = av.VideoFrame.from_ndarray(np.roll(picture, time, axis=1), "rgb24")
                container.mux(stream.encode(frame))
            container.mux(stream.encode())

    return timed(lambda: recording.save("ours.mp4")), timed(bare)
