"""The most that each setting may be. docs/limits.md states them."""

import reprlib
from collections.abc import Mapping
from typing import Any

_INT32 = 2**31 - 1  # which counts and indexes on the devices
_BY_SIZE = {
    1000: "horizon flow_steps frames num_critics num_min_critics num_models num_heads policy_delay "
    "rounds digits num_objectives",
    10**4: "num_decoders num_actions num_atoms dropped_atoms epochs n_step repeats generations "
    "factor lora_rank bins",
    10**5: "configs trials num_evals num_logs num_simulations num_starts num_cities burn_in "
    "sequence_length sequence_lookback context_length completion_length bits cues arms delay "
    "batch num_plans preferences",
    10**6: "members seeds test_seeds episodes eval_episodes hidden_sizes critic_sizes model_sizes "
    "vae_sizes memory_size embedding_size rollout_length unroll_length num_minibatches group_size "
    "max_steps levels subgoal_steps",
    10**7: "num_envs batch_size num_pairs resamples vocab_size",
    _INT32: "max_episode_steps warmup_steps target_period cloning_steps vae_steps round_steps",
}
#: By name. A list of sizes has the limit for each of them.
MOST = {name: most for most, names in _BY_SIZE.items() for name in names.split()}
LAYERS = 1000  # in a list of sizes
NESTING = 32  # of lists, tuples and dicts in a value or a space, and of wrappers
NESTING_OF_FILES = 200  # A description takes several levels of JSON for each of a value's.

_short = reprlib.Repr()
_short.maxstring = _short.maxother = 200
#: `repr`, for a value of any size and depth.
shown = _short.repr


def is_deeper(value: Any, most: int = NESTING) -> bool:
    """Whether containers lie within one another more than `most` deep, or hold themselves."""
    level = [value]
    for _ in range(most + 1):
        found = {id(x): x for x in level if isinstance(x, list | tuple | Mapping)}.values()
        if not found:
            return False
        level = [x for each in found for x in (each.values() if hasattr(each, "values") else each)]
    return True
