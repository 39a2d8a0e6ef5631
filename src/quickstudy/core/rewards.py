"""A reward must be one number, whatever it comes wrapped in. A failure has a charge."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from quickstudy.core.errors import InputError

_LARGEST_CHARGE = 1e15  # whose square a float32 still holds


def charge(worst_reward: Any, steps_left: Any, xp: Any = np) -> Any:
    """For an episode that ends in failure, so that ending early never pays."""
    return xp.maximum(worst_reward * xp.maximum(steps_left, 0), -_LARGEST_CHARGE)


def one_number(reward: Any, name: str) -> float:
    try:
        array = np.asarray(reward)
    except ValueError:  # ragged
        array = np.asarray(reward, object)
    if array.size == 1 and array.dtype.kind not in "USc" and hasattr(array.item(), "__float__"):
        return float(array.item())
    if array.size != 1:
        raise not_one_number(name, f"has shape {array.shape}")
    if isinstance(reward, Mapping):
        raise not_one_number(name, f"is a dict of {', '.join(map(str, reward))}")
    raise InputError(f"{name}'s reward is {reward!r}, and must be one number. Return a float.")


def not_one_number(name: str, found: str) -> InputError:
    return InputError(
        f"{name}'s reward {found}, and must be one number. Return a weighted sum of its parts."
    )
