"""A script that steps a Gymnasium vector env for the process that has started it.

It imports neither jaxrl nor JAX. `multiprocessing` would run the user's own script again, or fork
JAX's threads.
"""

import os
import pickle
import sys


def main() -> None:
    requests, replies = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What a simulator prints is no reply.
    sys.path[:] = pickle.load(requests)
    import gymnasium

    spec, count = pickle.load(requests)
    if "mujoco" in spec.entry_point:
        import mujoco

        mujoco.set_mju_user_warning(lambda message: None)  # as it is built: see `quiet_mujoco`
    vector = gymnasium.vector.SyncVectorEnv([lambda: gymnasium.make(spec)] * count)
    if "mujoco" in spec.entry_point:
        mujoco.set_mju_user_warning(None)
    while requests.peek(1):  # type: ignore[union-attr]
        method, arguments = pickle.load(requests)
        try:
            reply = getattr(vector, method)(**arguments)
        except Exception as error:
            reply = error
        pickle.dump(reply, replies)
        replies.flush()


if __name__ == "__main__":
    main()
