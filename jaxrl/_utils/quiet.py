"""Keeps dependencies' chatter from the user."""

import contextlib
import logging
from collections.abc import Iterator


@contextlib.contextmanager
def quiet_logs(least: int = logging.ERROR) -> Iterator[None]:
    """absl would configure the root logger, after which a user's `basicConfig` does nothing."""
    import absl.logging

    logger = absl.logging.get_absl_logger()
    placeholder = logging.NullHandler()
    logging.root.addHandler(placeholder)
    logger.addFilter(is_grave := lambda record: record.levelno >= least)
    try:
        yield
    finally:
        logger.removeFilter(is_grave)
        logging.root.removeHandler(placeholder)


@contextlib.contextmanager
def quiet_mujoco() -> Iterator[None]:
    """Its compiler prints of old attributes in others' models, and leaves a MUJOCO_LOG.TXT."""
    import mujoco

    before = mujoco.get_mju_user_warning()
    mujoco.set_mju_user_warning(lambda message: None)
    try:
        yield
    finally:
        mujoco.set_mju_user_warning(before)
