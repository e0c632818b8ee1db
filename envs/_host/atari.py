"""Where the Arcade Learning Environment's conventions differ from Gymnasium's."""

import dataclasses
from typing import Any
from unittest import mock

import numpy as np

#: What eases training, and is switched off for a score: in ALE's vector env, and in EnvPool.
_EASINGS = {"reward_clipping": True, "episodic_life": False, "life_loss_info": False}
ENVPOOL_EASINGS = "reward_clip", "episodic_life"


def limit(spec: Any) -> int | None:
    """The steps in which an episode reaches ALE's limit, which is in frames."""
    options = getattr(spec, "kwargs", {})
    frames = options.get("max_num_frames_per_episode")
    return frames and -(-frames // int(np.min(options.get("frameskip", 4))))


def is_eased(vector: Any) -> bool:
    """Whether it is ALE's vector env, and may clip rewards or end an episode at a lost life."""
    inner = vector.unwrapped
    if not type(inner).__module__.startswith("ale_py."):
        return False
    options = _EASINGS | getattr(inner.spec, "kwargs", {})
    return any(options[name] for name in _EASINGS)


@dataclasses.dataclass(frozen=True)
class WholeGames:
    """From a count to a vector env like the one `given`, with the game's rewards and endings."""

    given: Any  # a function from a count to a vector env, or a bare one from `make_vec`

    def __call__(self, count: int) -> Any:
        import ale_py
        import gymnasium

        # The env does not keep its arguments, so they are changed on their way to the emulator.
        emulator: Any = ale_py.ALEVectorInterface
        off = dict.fromkeys(_EASINGS, False)
        with mock.patch.object(ale_py, "ALEVectorInterface", lambda **x: emulator(**x | off)):
            return (
                self.given(count) if callable(self.given) else gymnasium.make_vec(self.given.spec)
            )
