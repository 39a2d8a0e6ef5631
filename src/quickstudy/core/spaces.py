"""Spaces as hashable data, and the conversions between raw values and a network's vectors.

`xp` is NumPy or `jax.numpy`, so that one definition serves host and compiled environments.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from quickstudy.core.errors import InputError

# Gymnasium's environments write "no bound" as infinity or as the largest float32.
_UNBOUNDED = 1e30
_SMALLEST_IMAGE_SIDE = 8
_MASK = "action_mask"


class SpaceMismatch(ValueError):
    """A value does not fit the space that was declared for it."""


@dataclass(frozen=True)
class Box:
    """Real values. `low` and `high` are flat, or have one entry where all entries are equal."""

    shape: tuple[int, ...]
    low: tuple[float, ...]
    high: tuple[float, ...]
    dtype: str
    # The flat indices of integer entries in a float Box, such as an FMU's switches. They are not
    # compared, so that a run which was stored without them still fits its simulator.
    whole: tuple[int, ...] = field(default=(), compare=False)
    parts: "Group | None" = None  # the Dict or Tuple of actions that this is the flat form of

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def policy_action(self) -> tuple[tuple[int, ...], type]:
        """Shape and dtype of an action as a policy gives it."""
        return (self.size,), np.float32

    @cached_property
    def is_image(self) -> bool:
        """uint8 with a height and a width, and perhaps channels before or after them."""
        has_sides = len(self.shape) in (2, 3) and sorted(self.shape)[-2] >= _SMALLEST_IMAGE_SIDE
        return self.dtype == "uint8" and has_sides

    @cached_property
    def is_whole(self) -> np.ndarray:
        """Which of the flat entries are whole numbers."""
        return np.isin(np.arange(self.size), self.whole) | (not self.dtype.startswith("float"))

    def flatten(self, value: Any, xp: Any = np) -> Any:
        if not self.is_image:
            return _shaped(value, self.shape, xp, np.float32).reshape(-1)
        pixels = _shaped(value, self.shape, xp, None).reshape(-1)
        if pixels.dtype == np.uint8:
            return pixels
        # A cast would wrap 256 round to 0, and turn a picture scaled to [0, 1] black.
        if xp is np and not np.array_equal(pixels, np.clip(pixels, 0, 255).round()):
            raise SpaceMismatch("expected whole numbers from 0 to 255, as its dtype is uint8")
        return pixels.astype(np.uint8)

    def legal(self, action: Any, xp: Any = np) -> Any:
        """Map [-1, 1] onto the bounds and clip. A dimension that lacks a bound is not scaled."""
        low, high, centre, half_range = self._scaling
        scaled = xp.minimum(xp.maximum(centre + half_range * action, low), high)
        if self.whole or not self.dtype.startswith("float"):
            scaled = xp.where(self.is_whole, xp.round(scaled), scaled)
        shaped = scaled.reshape(*action.shape[:-1], *self.shape)
        return shaped.astype(self.dtype) if xp is np else shaped

    def in_policy_units(self, legal: Any) -> Any:
        """Undo `legal`'s scaling, for flat rows."""
        *_, centre, half_range = self._scaling
        return (legal - centre) / np.where(half_range > 0, half_range, 1)

    def out_of_bounds(self, action: Any) -> Any:
        """Which components of a policy's action `legal` clips."""
        low, high = self.policy_bounds
        return (action < low) | (action > high)

    @cached_property
    def policy_bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """The bounds in a policy's units."""
        low, high, *_ = self._scaling
        return self.in_policy_units(low), self.in_policy_units(high)

    @cached_property
    def _scaling(self) -> tuple[np.ndarray, ...]:
        low, high = (np.broadcast_to(bound, self.size) for bound in (self.low, self.high))
        bounded = (low > -_UNBOUNDED) & (high < _UNBOUNDED)
        start, stop = np.where(bounded, low, -1.0), np.where(bounded, high, 1.0)
        dtype = np.float32 if self.dtype == "float32" else np.float64
        return tuple(x.astype(dtype) for x in (low, high, (start + stop) / 2, (stop - start) / 2))

    def __str__(self) -> str:
        if self.parts:
            return str(self.parts)
        low, high = (", ".join(f"{x:g}" for x in bound) for bound in (self.low, self.high))
        bounds = f"[{low}] to [{high}], " if len(self.low) + len(self.high) <= 12 else ""
        return f"Box({bounds}shape {self.shape}{', an image' if self.is_image else ''})"


@dataclass(frozen=True)
class Choices:
    """Discrete, MultiDiscrete or MultiBinary: part i takes `counts[i]` values from `starts[i]`."""

    kind: str
    shape: tuple[int, ...]
    counts: tuple[int, ...]
    starts: tuple[int, ...]
    dtype: str
    parts: "Group | None" = None  # as in Box

    @property
    def size(self) -> int:
        return len(self.counts) if self.kind == "MultiBinary" else sum(self.counts)

    @property
    def policy_action(self) -> tuple[tuple[int, ...], type]:
        """Shape and dtype of an action as a policy gives it: an index from 0 for each part."""
        return (len(self.counts),), np.int32

    def flatten(self, value: Any, xp: Any = np) -> Any:
        counts, starts, part, index_in_part = self._layout
        index = _shaped(value, self.shape, xp, None).reshape(-1) - starts
        if xp is np and not ((index >= 0) & (index < counts) & (index % 1 == 0)).all():
            raise SpaceMismatch(f"{value!r} is not in {self}")
        encoded = index if self.kind == "MultiBinary" else index[part] == index_in_part
        return encoded.astype(np.float32)

    def legal(self, action: Any, xp: Any = np) -> Any:
        shaped = (action + self._layout[1]).reshape((*action.shape[:-1], *self.shape))
        return shaped.astype(self.dtype) if xp is np else shaped

    @cached_property
    def _layout(self) -> tuple[np.ndarray, ...]:
        part = np.repeat(np.arange(len(self.counts)), self.counts)
        index_in_part = np.concatenate([np.arange(count) for count in self.counts])
        return np.array(self.counts), np.array(self.starts), part, index_in_part

    def __str__(self) -> str:
        if self.parts:
            return str(self.parts)
        if self.kind == "MultiBinary":
            return f"MultiBinary(shape {self.shape})"
        start = f", start {', '.join(map(str, self.starts))}" if any(self.starts) else ""
        return f"{self.kind}({', '.join(map(str, self.counts))}{start})"


@dataclass(frozen=True)
class Group:
    """A Dict, or with `keys` None a Tuple. Members flatten in this order, not the value's."""

    keys: tuple[Any, ...] | None
    members: tuple["Space", ...]

    @property
    def size(self) -> int:
        return sum(member.size for member in self.members)

    def flatten(self, value: Any, xp: Any = np) -> Any:
        if self.keys is None:
            if not hasattr(value, "__len__") or len(value) != len(self.members):
                raise SpaceMismatch(f"expected a tuple of {len(self.members)}, found {value!r}")
            parts = value
        else:
            if not isinstance(value, Mapping) or any(key not in value for key in self.keys):
                found = list(value) if isinstance(value, Mapping) else type(value).__name__
                raise SpaceMismatch(f"expected a dict with keys {list(self.keys)}, found {found}")
            parts = [value[key] for key in self.keys]
        pairs = zip(self.members, parts, strict=True)
        return xp.concatenate([member.flatten(part, xp) for member, part in pairs])

    def __str__(self) -> str:
        if self.keys is None:
            return f"Tuple({', '.join(map(str, self.members))})"
        pairs = zip(self.keys, self.members, strict=True)
        return f"Dict({', '.join(f'{key}: {member}' for key, member in pairs)})"


class Masked(Group):
    """An environment's own observation, followed by a mask from `info` or `action_masks()`.

    Networks obey this mask but do not read it, so the same weights serve with and without one.
    """

    def flatten(self, value: Any, xp: Any = np) -> Any:
        own = self.members[0].flatten(value["observation"], xp)
        return xp.concatenate([own, xp.asarray(value[_MASK], own.dtype)])

    def __str__(self) -> str:
        return f"{self.members[0]} with an action mask"


Space = Box | Choices | Group
ActionSpace = Box | Choices


def vector_shape(space: Space) -> tuple[int, ...] | None:
    """The shape of values that are flat already, so that a hot loop can skip `flatten`."""
    return space.shape if isinstance(space, Box) and len(space.shape) == 1 else None


def unflattened(space: Space, flat: np.ndarray) -> Any:
    """Undo `flatten`, for one value. Numbers stay as precise as float32 left them."""
    if isinstance(space, Group):
        parts = np.split(flat, np.cumsum([member.size for member in space.members])[:-1])
        values = tuple(map(unflattened, space.members, parts))
        return values if space.keys is None else dict(zip(space.keys, values, strict=True))
    if isinstance(space, Choices):
        parts = np.split(flat, np.cumsum(space.counts)[:-1])
        index = flat if space.kind == "MultiBinary" else np.array([*map(np.argmax, parts)])
        return space.legal(index.astype(int)[None])[0]
    is_rounded = not space.dtype.startswith("float") and (flat % 1).any()
    return flat.reshape(space.shape).astype(flat.dtype if is_rounded else space.dtype)


def indexed(name: str, shape: tuple[int, ...]) -> list[str]:
    """A name for each entry of an array."""
    return [name + "".join(f"[{n}]" for n in place) for place in np.ndindex(shape)]


def _shaped(value: Any, shape: tuple[int, ...], xp: Any, dtype: Any) -> Any:
    try:
        array = xp.asarray(value, dtype)
    except (TypeError, ValueError) as error:
        raise SpaceMismatch(f"expected numbers of shape {shape}, found {value!r}") from error
    if array.shape != shape:
        raise SpaceMismatch(f"expected shape {shape}, found {array.shape}")
    if array.dtype.kind not in "biuf":
        raise SpaceMismatch(f"expected numbers of shape {shape}, found {value!r}")
    return array


def describe_space(space: Any) -> Space:
    """Read a space of Gymnasium, the old Gym or gymnax; they share class and field names."""
    kinds = {cls.__name__ for cls in type(space).__mro__}
    if "Box" in kinds:
        shape = tuple(map(int, space.shape))
        low, high = (_compact(np.asarray(bound)) for bound in (space.low, space.high))
        return Box(shape, low, high, np.dtype(space.dtype).name, getattr(space, "whole", ()))
    for kind in kinds & {"Discrete", "MultiDiscrete", "MultiBinary"}:
        shape = tuple(map(int, space.shape))
        counts = 2 if kind == "MultiBinary" else space.n if kind == "Discrete" else space.nvec
        parts = (np.broadcast_to(x, shape).ravel() for x in (counts, getattr(space, "start", 0)))
        counts, starts = (tuple(map(int, part)) for part in parts)
        return Choices(kind, shape, counts, starts, np.dtype(space.dtype).name)
    if "Dict" in kinds:
        return Group(tuple(space.spaces), tuple(map(describe_space, space.spaces.values())))
    if "Tuple" in kinds:
        return Group(None, tuple(map(describe_space, space.spaces)))
    raise InputError(
        f"The space {space!r} is not supported. Use Box, Discrete, MultiDiscrete or MultiBinary "
        "from gymnasium.spaces; a Dict or a Tuple may nest them."
    )


def describe_action_space(space: Any, may_nest: bool = False) -> ActionSpace:
    """A Dict or a Tuple becomes one vector. Beside real numbers, a choice is a whole number."""
    if not isinstance(described := describe_space(space), Group):
        return described
    if not may_nest:
        raise InputError(
            f"Actions can be a {described} only in a single Gymnasium environment. Use one Box, "
            "Discrete, MultiDiscrete or MultiBinary, and unpack it in the environment's step."
        )
    leaves, entries = flat_parts(described), list[tuple[Any, Any, bool]]()
    for x in leaves:
        if isinstance(x, Box):
            entries += zip(*np.broadcast_arrays(x.low, x.high, x.is_whole), strict=True)
        else:
            entries += ((a, a + n - 1, True) for a, n in zip(x.starts, x.counts, strict=True))
    low, high, is_whole = np.array(entries, float).reshape(-1, 3).T
    if all(isinstance(x, Choices) for x in leaves):
        counts, starts = (tuple(map(int, x)) for x in (high - low + 1, low))
        return Choices("MultiDiscrete", low.shape, counts, starts, "int64", described)
    whole = tuple(np.flatnonzero(is_whole).tolist())
    return Box(low.shape, _compact(low), _compact(high), "float64", whole, described)


def nested_action(parts: Space | None, flat: Any) -> Any:
    """A legal action as the simulator takes it. `parts` are those of the action space."""
    if parts is None:
        return flat
    if not isinstance(parts, Group):
        return flat.reshape(parts.shape).astype(parts.dtype)[()]
    sizes = [sum(math.prod(x.shape) for x in flat_parts(member)) for member in parts.members]
    values = tuple(map(nested_action, parts.members, np.split(flat, np.cumsum(sizes)[:-1])))
    return values if parts.keys is None else dict(zip(parts.keys, values, strict=True))


def flat_action(parts: Space | None, action: Any) -> np.ndarray:
    """Undo `nested_action`. An action that is flat already may be given too."""
    if not (isinstance(parts, Group) and isinstance(action, Mapping | tuple)):
        return np.asarray(action, float).ravel()
    keys = parts.keys or range(len(parts.members))
    if len(action) != len(keys) or (isinstance(action, Mapping) and set(action) != set(keys)):
        raise SpaceMismatch(f"it must be a {parts}")
    values = [action[key] for key in keys] if isinstance(action, Mapping) else action
    return np.concatenate(list(map(flat_action, parts.members, values)))


def flat_parts(space: Space) -> list[Box | Choices]:
    """A space's leaves, in the order in which they are flattened."""
    if isinstance(space, Group):
        return [part for member in space.members for part in flat_parts(member)]
    return [space]


def is_image(part: Box | Choices) -> bool:
    return isinstance(part, Box) and part.is_image


def has_images(space: Space) -> bool:
    return any(map(is_image, flat_parts(space)))


def flat_dtype(space: Space) -> type:
    """Pixels stay uint8, unless they share a vector with other values."""
    return np.uint8 if all(map(is_image, flat_parts(without_mask(space)))) else np.float32


def vector_space(size: int) -> Box:
    return Box((size,), (-math.inf,), (math.inf,), "float32")


def with_mask(observation: Space, action: Choices) -> Group:
    return Group(("observation", _MASK), (observation, vector_space(sum(action.counts))))


def without_mask(space: Space) -> Space:
    return space.members[0] if isinstance(space, Masked) else space


def mask_span(space: Space) -> tuple[int, int] | None:
    """Where a Dict's action mask lies in the flat observation."""
    if isinstance(space, Group) and space.keys == ("observation", "task"):  # a revealed task
        return mask_span(space.members[0])
    if not isinstance(space, Group) or _MASK not in (space.keys or ()):
        return None
    place = (space.keys or ()).index(_MASK)
    start = sum(member.size for member in space.members[:place])
    return start, start + space.members[place].size


def without_bounds(space: Space) -> Space:
    """The space without its bounds, dtype and mask, to compare what a network would be given."""
    space = without_mask(space)
    if isinstance(space, Group):
        return Group(space.keys, tuple(map(without_bounds, space.members)))
    if isinstance(space, Box):
        return Box(space.shape, (), (), "uint8" if space.is_image else "")
    return replace(space, dtype="")


def _compact(bound: np.ndarray) -> tuple[float, ...]:
    values = tuple(map(float, bound.ravel()))
    return values[:1] if len(set(values)) == 1 else values


def space_to_json(space: Space) -> dict[str, Any]:
    if isinstance(space, Group):
        members = [space_to_json(member) for member in space.members]
        return {"kind": type(space).__name__, "keys": space.keys, "members": members}
    common: dict[str, Any] = {"shape": space.shape, "dtype": space.dtype}
    common |= {"parts": space_to_json(space.parts)} if space.parts else {}
    if isinstance(space, Choices):
        return {"kind": space.kind, **common, "counts": space.counts, "starts": space.starts}
    # JSON has no infinity.
    low, high = ([x if math.isfinite(x) else str(x) for x in b] for b in (space.low, space.high))
    whole = {"whole": space.whole} if space.whole else {}
    return {"kind": "Box", **common, "low": low, "high": high, **whole}


def space_from_json(data: Mapping[str, Any]) -> Space:
    if data["kind"] == "Masked":
        own, flags = map(space_from_json, data["members"])
        return Masked(("observation", _MASK), (own, flags))
    if data["kind"] == "Group":
        keys = None if data["keys"] is None else tuple(data["keys"])
        return Group(keys, tuple(map(space_from_json, data["members"])))
    shape, dtype = tuple(map(int, data["shape"])), np.dtype(data["dtype"]).name
    parts: Any = space_from_json(data["parts"]) if "parts" in data else None
    if data["kind"] == "Box":
        low, high = (tuple(map(float, data[end])) for end in ("low", "high"))
        return Box(shape, low, high, dtype, tuple(map(int, data.get("whole", ()))), parts)
    counts, starts = tuple(map(int, data["counts"])), tuple(map(int, data["starts"]))
    return Choices(data["kind"], shape, counts, starts, dtype, parts)
