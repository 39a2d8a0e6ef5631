"""The encoding of a task as a vector, for a critic or a loss. The actor never sees it."""

import dataclasses
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from quickstudy.core.errors import InputError
from quickstudy.core.spaces import indexed
from quickstudy.core.tasks import task_id

Path = tuple[str, ...]  # a task's key, and then the fields that lead inside its value

_MOST_NUMBERS, _MOST_VALUES = 128, 32


@dataclass(frozen=True)
class Quantity:
    """A number or an array, standardized over the training tasks."""

    name: str
    path: Path
    shape: tuple[int, ...]
    mean: tuple[float, ...]
    std: tuple[float, ...]
    signs: tuple[int, ...]  # where one is not 0, the logarithm of the magnitude is standardized
    spread: float  # the standard deviation in the user's units, as a root mean square

    @property
    def size(self) -> int:
        return len(self.mean)

    def encoded(self, value: Any) -> np.ndarray:
        numbers = _logged(np.ravel(value).astype(float), np.array(self.signs))
        return (numbers - self.mean) / np.where(np.array(self.std) > 0, self.std, 1)

    def moments(self, mean: np.ndarray, std: np.ndarray) -> tuple[Any, Any]:
        """The mean and std of a Gaussian over the encoding [..., size], in the user's units."""
        both = self.flat_moments(mean, std, np)
        mean, std = (x.reshape((*x.shape[:-1], *self.shape)) for x in both)
        return (mean, std) if mean.ndim else (float(mean), float(std))

    def flat_moments(self, mean: Any, std: Any, xp: Any) -> tuple[Any, Any]:
        signs, scale = np.array(self.signs), np.array(self.std)
        mean, std, is_log = mean * scale + np.array(self.mean), std * scale, signs != 0
        size = xp.exp(xp.where(is_log, mean + std**2 / 2, 0))  # of a log-normal
        spread = size * xp.sqrt(xp.expm1(xp.where(is_log, std**2, 0)))
        return xp.where(is_log, size * signs, mean), xp.where(is_log, spread, std)


@dataclass(frozen=True)
class Category:
    """One of a few values, encoded one-hot."""

    name: str
    path: Path
    labels: tuple[Any, ...]
    ids: tuple[int, ...]  # each value's `task_id`, since JSON may be unable to hold the value
    shares: tuple[float, ...]

    @property
    def size(self) -> int:
        return len(self.ids)

    def encoded(self, value: Any) -> np.ndarray:
        found = task_id(value)
        return np.array([each == found for each in self.ids], float)


@dataclass(frozen=True)
class TaskSpace:
    """The parts of a task's vector: the quantities, and then the categories."""

    quantities: tuple[Quantity, ...]
    categories: tuple[Category, ...]
    reward_only: tuple[int, ...] = ()  # the places of the numbers that no observation shows

    @classmethod
    def of(cls, examples: Sequence[Any], drawn: Mapping[str, Any]) -> "TaskSpace | None":
        """Fit the encoding to sampled tasks, or give None if they cannot be encoded.

        `drawn` has the distribution of each key of --vary.
        """
        choice_keys = [key for key, each in drawn.items() if each.kind == "choice"]
        leaves = [dict(_leaves(task, (), choice_keys)) for task in examples]
        if not leaves[0] or any(each.keys() != leaves[0].keys() for each in leaves):
            return None
        parts: list[Quantity | Category | None] = []
        for path in leaves[0]:
            name, values = _name(path, leaves[0]), [each[path] for each in leaves]
            if path[0] in choice_keys:
                parts.append(_category(name, path, drawn[path[0]].arguments))
            elif all(isinstance(x, str | bool | None) for x in values):
                parts.append(_category(name, path, values))
            else:
                is_log = path[0] in drawn and drawn[path[0]].kind in ("loguniform", "scale")
                parts.append(_quantity(name, path, values, is_log))
        space = cls(
            tuple(x for x in parts if isinstance(x, Quantity)),
            tuple(x for x in parts if isinstance(x, Category)),
        )
        return space if None not in parts and space.size <= _MOST_NUMBERS else None

    @property
    def numbers(self) -> int:
        """How many entries of a vector belong to quantities."""
        return sum(each.size for each in self.quantities)

    @property
    def size(self) -> int:
        return self.numbers + sum(each.size for each in self.categories)

    @property
    def parts(self) -> tuple[Quantity | Category, ...]:
        return *self.quantities, *self.categories

    def with_reward_only(self, names: Collection[str]) -> "TaskSpace":
        """`names` are keys, or entries of one. A number that does not vary is left out."""
        numbers = [
            std > 0 and (each.path[0] in names or name in names)
            for each in self.quantities
            for name, std in zip(indexed(each.name, each.shape), each.std, strict=True)
        ]
        return dataclasses.replace(self, reward_only=tuple(np.flatnonzero(numbers).tolist()))

    def values(self, task: Any) -> dict[str, Any]:
        """A task's value of each part, by name. What the task lacks is left out."""
        whole = [each.path[0] for each in self.categories if not each.path[1:]]
        found = dict(_leaves(task, (), whole))
        return {each.name: found[each.path] for each in self.parts if each.path in found}

    def vectors(self, tasks: Sequence[Any]) -> np.ndarray:
        """The tasks' encodings, [tasks, size]."""
        rows = []
        for values in map(self.values, tasks):
            if lacking := [each.name for each in self.parts if each.name not in values]:
                raise InputError(
                    f"The run learns from each task's {lacking[0]}, which these tasks lack. Vary "
                    "the same keys as it was started with."
                )
            rows.append(np.concatenate([each.encoded(values[each.name]) for each in self.parts]))
        return np.array(rows, np.float32)

    def described(self, mean: Any, std: Any, probabilities: Any) -> dict[str, Any]:
        """(mean, std) of each quantity, and {value: probability} of each category."""
        mean, std, probabilities = (np.asarray(x, float) for x in (mean, std, probabilities))
        found: dict[str, Any] = {}
        for quantity, span in zip(self.quantities, spans(self.quantities), strict=True):
            found[quantity.name] = quantity.moments(mean[..., span], std[..., span])
        for category, span in zip(self.categories, spans(self.categories), strict=True):
            shares = np.moveaxis(probabilities[..., span], -1, 0).tolist()
            found[category.name] = dict(zip(category.labels, shares, strict=True))
        return found

    def flat_moments(self, mean: Any, std: Any, probabilities: Any, xp: Any) -> tuple[Any, Any]:
        """The means and stds of one estimate, as two vectors whose entries have `entry_names`."""
        parts = zip(self.quantities, spans(self.quantities), strict=True)
        pairs = [quantity.flat_moments(mean[span], std[span], xp) for quantity, span in parts]
        pairs.append((probabilities, xp.sqrt(xp.maximum(probabilities * (1 - probabilities), 0))))
        means, stds = zip(*pairs, strict=True)
        return xp.concatenate(means), xp.concatenate(stds)

    @property
    def entry_names(self) -> list[str]:
        numbers = [name for x in self.quantities for name in indexed(x.name, x.shape)]
        return numbers + [f"{x.name}={label}" for x in self.categories for label in x.labels]

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "TaskSpace":
        """From what `dataclasses.asdict` gave."""

        def parts(kind: Any, name: str) -> tuple[Any, ...]:
            return tuple(kind(**{k: _label(x) for k, x in each.items()}) for each in data[name])

        reward_only = tuple(map(int, data.get("reward_only", ())))
        return cls(parts(Quantity, "quantities"), parts(Category, "categories"), reward_only)


def spans(parts: Sequence[Quantity | Category]) -> list[slice]:
    """Each part's slice of a vector that holds them end to end."""
    stops = np.cumsum([each.size for each in parts], dtype=int).tolist()
    return [slice(stop - each.size, stop) for each, stop in zip(parts, stops, strict=True)]


def _leaves(value: Any, path: Path, whole: Sequence[str]) -> Iterator[tuple[Path, Any]]:
    """The values inside nested dicts and records. The keys in `whole` are not taken apart."""
    if not (path and path[0] in whole):
        if dataclasses.is_dataclass(value):
            value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        value = value._asdict() if hasattr(value, "_asdict") else value
        if isinstance(value, Mapping):
            for key in sorted(value, key=str):
                yield from _leaves(value[key], (*path, str(key)), whole)
            return
    yield path, value


def _name(path: Path, others: Mapping[Path, Any]) -> str:
    """A part's name. A field of the simulator's own task has no prefix, as in `adapt --task`."""
    is_own_field = path[0] == "task" and path[1:] and path[1:] not in others
    return ".".join(path[1:] if is_own_field else path)


def _quantity(name: str, path: Path, values: list[Any], is_log: bool) -> Quantity | None:
    try:
        numbers = np.array(values)
    except ValueError:  # ragged
        return None
    if numbers.dtype.kind not in "biuf" or not numbers.size or not np.isfinite(numbers).all():
        return None
    flat = numbers.reshape(len(values), -1).astype(float)
    signs, spread = np.sign(flat[0]).astype(int) * is_log, float(np.sqrt(flat.var(axis=0).mean()))
    flat = _logged(flat, signs)
    std = np.where(np.ptp(flat, axis=0) > 0, flat.std(axis=0), 0)
    means, stds, logs = (tuple(x.tolist()) for x in (flat.mean(axis=0), std, signs))
    return Quantity(name, path, numbers.shape[1:], means, stds, logs, spread)


def _logged(numbers: np.ndarray, signs: np.ndarray) -> np.ndarray:
    return np.where(signs != 0, np.log(np.maximum(np.abs(numbers), 1e-300)), numbers)


def _category(name: str, path: Path, values: Sequence[Any]) -> Category | None:
    ids = [task_id(value) for value in values]
    labels = {found: _label(value) for found, value in zip(ids, values, strict=True)}
    if len(labels) > _MOST_VALUES:
        return None
    shares = tuple(ids.count(each) / len(ids) for each in labels)
    return Category(name, path, tuple(labels.values()), tuple(labels), shares)


def _label(value: Any) -> Any:
    """A form of the value that can be a dict's key, and that JSON can hold."""
    if isinstance(value, list | tuple):
        return tuple(map(_label, value))
    return value if isinstance(value, str | int | float | None) else str(value)
