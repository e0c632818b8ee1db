"""Prompts for a language model, with a reward that can be verified."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl._core import Box, Env, MultiDiscrete, field
from jaxrl._utils.errors import ConfigError, whole
from jaxrl.parts.tokens import until_eos

_PAD = -1
_EOS = 12


def from_prompts(
    prompts: Sequence[Sequence[int]],
    reward: Callable[[Any, Any], Any] | None = None,
    *,
    vocab_size: int,
    completion_length: int,
    eos_token: int | None = None,
    answers: Sequence[Sequence[int]] | None = None,
    in_python: bool = False,
) -> Env:
    """An env whose one step is a whole completion of a prompt, drawn from lists of token ids.

    >>> def echoes(prompt, completion):
    ...     return completion[0] == prompt[0]
    >>> echo = envs.from_prompts([[1, 2], [3]], echoes, vocab_size=4, completion_length=2)

    Args:
        reward: A JAX function of one prompt and its completion, each padded at the end with -1.
            Without one, the reward is 1 for a completion that is its prompt's answer.
        eos_token: Ends a completion. The reward sees neither it nor what follows.
        answers: One for each prompt, without `eos_token`. An agent may clone them.
        in_python: `reward` is any function of two lists with no padding, reached by a callback.
    """
    if reward is None and answers is None:
        raise ConfigError("Prompts need a reward function, or answers to match.")
    vocab_size = whole("vocab_size", vocab_size)
    length = whole("completion_length", completion_length)
    if eos_token is not None and whole("eos_token", eos_token, minimum=0) >= vocab_size:
        raise ConfigError(f"eos_token={eos_token} must be below vocab_size={vocab_size}.")
    padded = _padded("prompts", prompts, vocab_size)
    padded_answers = None
    if answers is not None:
        padded_answers = _padded("answers", answers, vocab_size, length)
        if len(padded_answers) != len(padded):
            raise ConfigError(
                f"There are {len(padded)} prompts, but {len(padded_answers)} answers."
            )
        if (padded_answers == (_PAD if eos_token is None else eos_token)).any():
            raise ConfigError(
                "An answer must not hold eos_token. If there is none, it must have exactly "
                f"completion_length={length} tokens."
            )
    return Prompts(
        prompts=padded,
        answers=padded_answers,
        reward=reward,
        vocab_size=vocab_size,
        completion_length=length,
        eos_token=_PAD if eos_token is None else int(eos_token),
        in_python=in_python,
    )


def _padded(name: str, rows: Any, vocab_size: int, length: int | None = None) -> np.ndarray:
    if not (rows := [np.asarray(row) for row in rows]):
        raise ConfigError(f"There are no {name}.")
    for i, row in enumerate(rows):
        if row.ndim != 1 or row.dtype.kind not in "iu" or not len(row):
            raise ConfigError(f"{name}[{i}] must be a list of one token id or more, not {row}.")
        if not 0 <= row.min() <= row.max() < vocab_size:
            raise ConfigError(f"{name}[{i}] has ids outside 0 to {vocab_size - 1}. Do not pad it.")
        if length is not None and len(row) > length:
            raise ConfigError(f"{name}[{i}] is longer than completion_length={length}.")
    padded = np.full((len(rows), length or max(map(len, rows))), _PAD, np.int32)
    for target, row in zip(padded, rows, strict=True):
        target[: len(row)] = row
    return padded


class Prompts(Env):
    """The state is the number of the prompt."""

    prompts: Any
    answers: Any
    reward: Any = field(static=True)
    vocab_size: int = field(static=True)
    completion_length: int = field(static=True)
    eos_token: int = field(static=True)
    in_python: bool = field(static=True)

    @property  # type: ignore[misc]
    def max_episode_steps(self) -> int:
        return 1

    @property
    def observation_space(self) -> dict[str, Box]:
        shapes = {"prompt": self.prompts.shape[1:], "eos_token": ()}
        return {n: Box(_PAD, self.vocab_size - 1, shape, np.int32) for n, shape in shapes.items()}

    @property
    def action_space(self) -> MultiDiscrete:
        return MultiDiscrete([self.vocab_size] * self.completion_length)

    def reset(self, key: jax.Array) -> tuple[Any, Any]:
        row = jax.random.randint(key, (), 0, len(self.prompts))
        return self._observed(row), row

    def step(self, key: jax.Array, state: Any, action: jax.Array) -> tuple[Any, Any, Any, Any, Any]:
        obs = self._observed(state)
        counts = until_eos(action, self.eos_token)
        texts = obs["prompt"], jnp.where(counts & (action != self.eos_token), action, _PAD)
        if self.reward is None:
            reward = (texts[1] == jnp.asarray(self.answers)[state]).all()
        elif self.in_python:
            reward = jax.pure_callback(
                _OnHost(self.reward),
                jax.ShapeDtypeStruct((), np.float32),
                *texts,
                vmap_method="broadcast_all",
            )
        else:
            reward = self.reward(*texts)
        return obs, state, reward, True, False

    def info(self, state: Any, action: jax.Array, next_state: Any) -> dict[str, Any]:
        if self.answers is None:
            return {}
        answer = jnp.asarray(self.answers)[state]
        return {"answer": jnp.where(answer == _PAD, self.eos_token, answer)}

    def _observed(self, row: jax.Array) -> dict[str, Any]:
        return {"prompt": jnp.asarray(self.prompts)[row], "eos_token": jnp.int32(self.eos_token)}


@dataclasses.dataclass(frozen=True)
class _OnHost:
    """One callback for a whole batch. It compares by its function, so a program is found again."""

    reward: Callable[[list[int], list[int]], Any]

    def __call__(self, prompt: Any, completion: Any) -> np.ndarray:
        prompts, completions = (
            [row[row != _PAD].tolist() for row in np.asarray(x).reshape(-1, x.shape[-1])]
            for x in (prompt, completion)
        )
        rewards = list(map(float, map(self.reward, prompts, completions)))
        return np.array(rewards, np.float32).reshape(prompt.shape[:-1])


class Task(Prompts):
    """Tokens 0 to 9 are digits, 10 is "+", 11 is "=", and 12 ends an answer."""

    task: str = field(static=True)
    digits: int = field(static=True, min=1, help="Of the string, or the most of each summand.")
    split: str = field(default="train", static=True, help="Or test: a tenth, which is held out.")

    reward: Any = None
    vocab_size: int = _EOS + 1
    eos_token: int = _EOS
    in_python: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.split not in ("train", "test"):
            raise ConfigError(f"split={self.split!r} must be 'train' or 'test'.")
        if self.digits > (most := 6 if self.task == "reverse" else 3):
            raise ConfigError(f"digits={self.digits} must be {most} or fewer.")

    @property
    def name(self) -> str:
        return f"tokens/{self.task}"

    @property  # type: ignore[misc]
    def prompts(self) -> np.ndarray:
        return _table(self.task, self.digits, self.split)[0]

    @property  # type: ignore[misc]
    def answers(self) -> np.ndarray:
        return _table(self.task, self.digits, self.split)[1]

    @property  # type: ignore[misc]
    def completion_length(self) -> int:
        return int(self.answers.shape[1])

    def _recipe(self) -> tuple[dict[str, Any], dict[str, Any]] | None:
        return {}, {"digits": self.digits, "split": self.split}


@functools.cache
def _table(task: str, digits: int, split: str) -> tuple[np.ndarray, np.ndarray]:
    def ids(text: str, length: int) -> list[int]:
        return ["0123456789+=".index(x) for x in text] + [_PAD] * (length - len(text))

    size = 10**digits
    count = size if task == "reverse" else size**2
    order = np.random.RandomState(0).permutation(count)  # whose stream NumPy never changes
    numbers = order[: count // 10] if split == "test" else order[count // 10 :]
    if task == "reverse":
        texts = [(f"{n:0{digits}}=", f"{n:0{digits}}"[::-1]) for n in numbers]
    else:
        texts = [(f"{a}+{b}=", str(a + b)) for a, b in zip(*divmod(numbers, size), strict=True)]
    lengths = (digits + 1, digits + 1) if task == "reverse" else (2 * digits + 2, digits + 2)
    prompts, answers = (
        np.array([ids(x[i], lengths[i]) for x in texts], np.int32) for i in range(2)
    )
    return prompts, answers


TASKS = {
    "tokens/reverse": functools.partial(Task, task="reverse", digits=4),
    "tokens/add": functools.partial(Task, task="add", digits=2),
}
