"""Pictures of classic control and of boards. gymnax's own renderer needs Gym and pygame."""

from collections.abc import Callable
from typing import Any

import numpy as np

_WIDTH, _HEIGHT = 400, 260
_FINE = 2  # pixels drawn per pixel shown, which smooths the edges
_INK = "#444444"
_BODY = "#1f77b4"
_LIMB = "#ff7f0e"
_GOAL = "#2ca02c"
_CHANNELS = np.array(
    [
        [0x1F77B4, 0xFF7F0E, 0xC7C7C7, 0x2CA02C, 0xD62728],
        [0x9467BD, 0x8C564B, 0xE377C2, 0xBCBD22, 0x17BECF],
    ]
).ravel()


class _Canvas:
    """Positions are complex numbers in the env's units, with up as the imaginary axis."""

    def __init__(self, centre: complex, width: float) -> None:
        from PIL import Image, ImageDraw

        self.image = Image.new("RGB", (_WIDTH * _FINE, _HEIGHT * _FINE), "white")
        self._pen = ImageDraw.Draw(self.image)
        self._centre = centre
        self._width = width

    def line(self, points: Any, colour: str, pixels: int) -> None:
        self._pen.line(list(map(self._pixel, points)), colour, pixels * _FINE, joint="curve")

    def dot(self, point: complex, colour: str, pixels: int) -> None:
        x, y = self._pixel(point)
        radius = pixels * _FINE / 2
        self._pen.ellipse((x - radius, y - radius, x + radius, y + radius), colour)

    def limb(self, start: complex, end: complex, colour: str) -> None:
        self.line([start, end], colour, 8)
        self.dot(end, colour, 8)
        self.dot(start, _INK, 10)

    def _pixel(self, point: complex) -> tuple[float, float]:
        offset = complex(point - self._centre) * self.image.width / self._width
        return self.image.width / 2 + offset.real, self.image.height / 2 - offset.imag


def _cart_pole(state: Any, params: Any) -> _Canvas:
    edge = params.x_threshold
    length = 2 * params.length
    cart = complex(state.x)
    canvas = _Canvas(0.5j * length, max(2.3 * edge, 2 * length))
    canvas.line([-edge, edge], _INK, 1)
    canvas.line([cart - 0.25, cart + 0.25], _BODY, 20)
    canvas.limb(cart, cart + length * 1j * np.exp(-1j * state.theta), _LIMB)
    return canvas


def _pendulum(state: Any, params: Any) -> _Canvas:
    canvas = _Canvas(0, 3.6)
    canvas.limb(0, 1j * np.exp(1j * state.theta), _LIMB)
    return canvas


def _acrobot(state: Any, params: Any) -> _Canvas:
    canvas = _Canvas(0, 6.8)
    elbow = -1j * np.exp(1j * state.joint_angle1)
    canvas.line([-3 + 1j, 3 + 1j], _GOAL, 1)
    canvas.limb(0, elbow, _BODY)
    canvas.limb(elbow, elbow + elbow * np.exp(1j * state.joint_angle2), _LIMB)
    return canvas


def _mountain_car(state: Any, params: Any) -> _Canvas:
    def ground(x: Any) -> Any:
        return x + 0.4j * np.sin(3 * x)

    low = params.min_position
    high = params.max_position
    flag = ground(params.goal_position)
    canvas = _Canvas((low + high) / 2 + 0.05j, 1.05 * (high - low))
    canvas.line(ground(np.linspace(low, high, 100)), _INK, 2)
    canvas.line([flag, flag + 0.15j], _GOAL, 4)
    canvas.dot(ground(state.position) + 0.04j, _BODY, 18)
    return canvas


SCENES: dict[str, Callable[[Any, Any], _Canvas]] = {
    "CartPole-v1": _cart_pole,
    "Pendulum-v1": _pendulum,
    "Acrobot-v1": _acrobot,
    "MountainCar-v0": _mountain_car,
    "MountainCarContinuous-v0": _mountain_car,
}


def scene(name: str, state: Any, params: Any) -> np.ndarray:
    return np.asarray(SCENES[name](state, params).image.reduce(_FINE))


def board(obs: np.ndarray) -> np.ndarray:
    """A colour for each channel. Where several are set, the first shows."""
    cells = np.atleast_3d(obs) != 0
    colour = np.where(cells.any(axis=2), _CHANNELS[cells.argmax(axis=2) % len(_CHANNELS)], 0x111111)
    pixels = np.stack([colour >> 16, colour >> 8, colour], axis=2).astype(np.uint8)
    size = max(1, _HEIGHT // max(cells.shape[:2]))
    return pixels.repeat(size, axis=0).repeat(size, axis=1)
