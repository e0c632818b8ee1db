"""Episodes as MP4, and pictures from MuJoCo."""

import ctypes.util
import sys

import av
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image, ImageSequence

import jaxrl
from jaxrl import ConfigError, envs
from jaxrl.envs import probes

BALL = """<mujoco><option timestep="0.002"/>
<visual><global offwidth="64" offheight="48"/><quality shadowsize="0"/></visual>
<worldbody><camera name="side" pos="0 -2 0" xyaxes="1 0 0 0 0 1"/><body>
  <joint name="x" type="slide" axis="1 0 0"/><geom size=".2" mass="1" rgba="1 0 0 1"/>
</body><body mocap="true" pos="0 0 .5"><geom size=".1" contype="0" rgba="0 0 1 1"/></body>
</worldbody><actuator><motor joint="x" ctrlrange="-1 1"/></actuator></mujoco>"""
COLOURS = np.uint8([[200, 30, 30], [30, 200, 30], [30, 30, 200], [240, 240, 240]])
needs_opengl = pytest.mark.skipif(not ctypes.util.find_library("EGL"), reason="EGL is missing")


class Drawn(probes.Counter):
    def render(self, obs, state):
        return np.broadcast_to(COLOURS[state], (5, 7, 3))


def decoded(path):
    """Its frames, and the seconds for which it plays."""
    with av.open(path) as file:
        (stream,) = file.streams
        assert (stream.codec_context.name, stream.pix_fmt) == ("h264", "yuv420p")
        frames = [frame.to_ndarray(format="rgb24") for frame in file.decode(stream)]
        return np.array(frames, int), float(stream.duration * stream.time_base)


def test_an_mp4_has_the_frames_at_an_even_size_however_it_is_saved(tmp_path):
    video = jaxrl.render(lambda obs: 0, Drawn(), tmp_path / "a.MP4")
    assert "<video" in video._repr_html_()
    video.save(tmp_path / "a.gif")
    assert Image.open(tmp_path / "a.gif").n_frames == 4
    jaxrl.render(lambda obs: 0, Drawn()).save(tmp_path / "b.mp4")
    for name in "a.MP4", "b.mp4":
        frames, seconds = decoded(tmp_path / name)
        assert frames.shape == (4, 6, 8, 3)
        assert abs(frames - COLOURS[:, None, None]).max() < 8
        assert seconds == pytest.approx(4 * 0.05)


def test_a_missing_extra_or_a_wrong_suffix_is_named_before_playing(
    tmp_path, monkeypatch, no_compiling
):
    monkeypatch.setitem(sys.modules, "av", None)
    for name, message in ("a.mp4", r"jaxrl\[video\]"), ("a.avi", r"end in \.gif or \.mp4"):
        with no_compiling(), pytest.raises(ConfigError, match=message):
            jaxrl.render(lambda obs: 0, Drawn(), tmp_path / name)
    assert not list(tmp_path.iterdir())


@needs_opengl
@pytest.mark.parametrize("camera", ["side", pytest.param(None, marks=pytest.mark.full)])
def test_a_robot_plays_in_real_time(camera, tmp_path):
    (tmp_path / "ball.xml").write_text(BALL)
    env = envs.from_mjcf(tmp_path / "ball.xml", reward=lambda *_: 0, substeps=3, camera=camera)
    env = envs.randomize(env.replace(max_episode_steps=200), gravity=(9, 10))
    video = jaxrl.render(lambda obs: jnp.ones(1), env, tmp_path / "a.mp4")
    frames, seconds = decoded(tmp_path / "a.mp4")
    assert seconds == pytest.approx(1.2, abs=0.025)
    assert frames.shape[1:] == (48, 64, 3)
    first, last = (np.argwhere(x[..., 0] > x[..., 2] + 40).mean(axis=0) for x in frames[[0, -1]])
    assert last[1] - first[1] == pytest.approx(20 if camera else 0, abs=3)  # The default follows.
    assert np.argwhere(frames[0, ..., 2] > frames[0, ..., 0] + 40)[:, 0].mean() < first[0]
    video.save(tmp_path / "a.gif")
    with Image.open(tmp_path / "a.gif") as gif:
        assert sum(x.info["duration"] for x in ImageSequence.Iterator(gif)) == 1200 + 1000


@needs_opengl
@pytest.mark.full
def test_brax_gives_a_video_too(tmp_path):
    env = envs.make("brax/inverted_pendulum", backend="spring")
    episode = jaxrl.render(lambda obs: jnp.ones(1), env)
    episode.save(tmp_path / "a.mp4")
    frames, seconds = decoded(tmp_path / "a.mp4")
    assert seconds == pytest.approx((episode.steps + 1) * float(env.unwrapped.dt))
    assert abs(frames[-1] - frames[0]).max() > 50


@needs_opengl
@pytest.mark.full
@pytest.mark.parametrize("backend", ["", "disable"])
def test_a_new_process_draws_quietly_or_says_what_to_install(backend, python, tmp_path):
    (tmp_path / "ball.xml").write_text(BALL)
    code = (
        "import mujoco, jaxrl\n"
        "env = jaxrl.envs.from_mjcf('ball.xml', reward=lambda *_: 0)\n"
        "jaxrl.render(lambda obs: obs[:1], env, 'a.mp4', max_steps=3)\n"
        "import triton"  # which crashes a process that has loaded Mesa
    )
    done = python("-c", code, check=False, MUJOCO_GL=backend)
    if backend:
        assert "ConfigError: MuJoCo needs OpenGL" in done.stderr
    else:
        assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
