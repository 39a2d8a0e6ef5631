"""Which columns of an observation, or fields of `info`, a user means."""

import re
from collections.abc import Sequence

from quickstudy.core.errors import InputError
from quickstudy.core.spaces import Group, Space, without_mask


def find_columns(option: str, names: Sequence[str], space: Space) -> tuple[list[int], list[str]]:
    """A name is a column's number, a range such as 2:5, a Dict's key, or else a field of `info`."""
    keys, start, space = {}, 0, without_mask(space)
    if isinstance(space, Group):
        for key, member in zip(space.keys or (), space.members, strict=False):
            keys[str(key)], start = range(start, start + member.size), start + member.size
    columns: list[int] = []
    fields = []
    for name in names:
        if match := re.fullmatch(r"([0-9]{1,9})(?::([0-9]{1,9}))?", name):
            span = range(int(match[1]), int(match[2] or int(match[1]) + 1))
            if not span or span.stop > space.size:
                raise InputError(
                    f"{option} {name} is not a column of the observation, 0 to {space.size - 1}."
                )
            columns += span
        elif name in keys:
            columns += keys[name]
        else:
            fields.append(name)
    return columns, fields
