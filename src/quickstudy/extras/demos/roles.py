"""Find a file's observations, actions and other roles among its column, array or key names."""

import re
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from functools import cache
from itertools import groupby
from typing import Any, NamedTuple

from quickstudy.core.errors import InputError, suggestion

# Each role's usual names. Where a file has several, the first is taken.
_VECTORS = {
    "next_obs": "next_observations next_observation next_obs new_obs obs_next next_states "
    "next_state state_next",
    "obs": "observations observation obs states state",
    "action": "actions action acts act acs",
}
_SCALARS = {
    "reward": "rewards reward rews rew",
    "terminated": "terminations terminated terminateds terminals terminal is_terminal",
    "truncated": "truncations truncated truncateds timeouts timeout",
    "done": "dones done is_last",
    "first": "episode_starts episode_start is_first",
    "episode": "episode episodes episode_id episode_ids episode_index episode_number eps_id ep "
    "trajectory trajectory_id traj traj_id",
    "env": "env_id env_index",
    "step": "step timestep time_step step_index frame_index t time",
    "task": "quickstudy_task",
}
ROLES = (*_VECTORS, *_SCALARS)
ENDINGS = ("terminated", "truncated", "done")

_NONE = "none"  # in place of a name: no column has that role
_MOST_SHOWN = 30
_POLICY_OUTPUT = re.compile(r"prob|log_?p|logit|dist|mask", re.I)

Columns = Mapping[str, Sequence[str]]  # the user's own names for some roles


class Roles(NamedTuple):
    vectors: dict[str, dict[str, list[str]]]  # columns by role and member; a sole member is ""
    scalars: dict[str, str]
    chosen: frozenset[str]  # the roles given in --columns, also as `none`
    left_out: list[str]  # unread columns named like a part of the observation or the action

    @property
    def names(self) -> list[str]:
        parts = (name for role in self.vectors for name in self.columns_of(role))
        return list(dict.fromkeys([*parts, *self.scalars.values()]))

    def columns_of(self, role: str) -> list[str]:
        return [name for names in self.vectors[role].values() for name in names]


class MissingRole(InputError):
    """No observations or actions were found, so the file may hold no steps at all."""


def checked_columns(given: Mapping[str, str | Sequence[str]] | None) -> Columns:
    columns: dict[str, list[Any]] = {}
    for written, names in (given or {}).items():
        plain = plain_name(written)
        usual = (role for role, x in (_VECTORS | _SCALARS).items() if plain in x.split())
        if (role := next(usual, plain)) not in ROLES:
            raise InputError(
                f"--columns has no role {written!r}.{suggestion(plain, ROLES)} There are: "
                f"{', '.join(ROLES)}."
            )
        if role in columns:
            raise InputError(f"--columns gives {role} twice. Keep one.")
        columns[role] = list(names) if isinstance(names, list | tuple) else [names]
        if not columns[role] or not all(isinstance(x, str) and x.strip() for x in columns[role]):
            raise InputError(f"--columns {written} needs one or more names, not {names!r}.")
    return columns


def require_only(file: object, columns: Columns, *roles: str) -> None:
    """Refuse --columns for any role but these, where the format fixes the others."""
    if others := [role for role in columns if role not in roles]:
        raise InputError(
            f"The format of {file} fixes what --columns {others[0]} would choose. Leave it out."
        )


def find_roles(file: object, names: Sequence[str], columns: Columns) -> Roles:
    absent = [x for x in _SCALARS if list(columns.get(x, ())) == [_NONE] and _NONE not in names]
    chosen = {role: [] if role in absent else picked(file, names, x) for role, x in columns.items()}
    taken = {name for each in chosen.values() for name in each}
    free = [name for name in names if name not in taken]
    roles = Roles({}, {}, frozenset(chosen), [])
    for role, usual in _VECTORS.items():
        if role in chosen:
            roles.vectors[role] = {"": chosen[role]}
        elif role != "next_obs" or "obs" not in chosen:
            found = (_members(file, free, prefix) for prefix in usual.split())
            if members := next(filter(None, found), None):
                # Beside `action`, such a column as `action_prob` may be something else.
                roles.vectors[role] = {"": members[""]} if "" in members else members
                others = [x for key, each in members.items() if key for x in each if "" in members]
                if role != "next_obs":
                    roles.left_out.extend(
                        x for x in others if role == "obs" or not _POLICY_OUTPUT.search(x)
                    )
                used = set(roles.names)
                free = [name for name in free if name not in used]
    for role, usual in _SCALARS.items():
        found_names = chosen.get(
            role, [x for y in usual.split() for x in free if plain_name(x) == y]
        )
        if len(chosen.get(role, ())) > 1:
            raise InputError(f"--columns {role} takes one name, not {listed(found_names)}.")
        if found_names:
            roles.scalars[role] = found_names[0]

    for role, what in (("obs", "observations"), ("action", "actions")):
        if role not in roles.vectors:
            raise MissingRole(
                f"{file} has no {what} under a known name. It has: {listed(names)}. "
                "Say which is which, as in --columns obs=x,speed action=force reward=score."
            )
    plain = [plain_name(name) for name in names]
    for name in roles.names:
        if names.count(name) > 1 or (name not in taken and plain.count(plain_name(name)) > 1):
            raise InputError(f"{file} has two columns called {name!r}. Rename or delete one.")
    return roles


def has_roles(file: object, names: Sequence[str], columns: Columns) -> bool:
    """Whether these names include observations and actions, though perhaps with a mistake."""
    try:
        find_roles(file, names, columns)
    except InputError as error:
        return not isinstance(error, MissingRole)
    return True


def picked(file: object, names: Sequence[str], patterns: Sequence[str]) -> list[str]:
    """The matching names, in the patterns' order. A pattern may hold commas or a `*`."""
    found = []
    for whole in patterns:
        for pattern in [whole] if whole in names else whole.split(","):
            wanted = plain_name(pattern).replace("[", "[[]")
            matches = [name for name in names if fnmatchcase(plain_name(name), wanted)]
            if not matches or not pattern.strip():
                raise MissingRole(
                    f"--columns names {pattern!r}, which {file} lacks.{suggestion(pattern, names)} "
                    f"It has: {listed(names)}."
                )
            found += [pattern] if pattern in names else _numbers_in_order(matches)
    return found


def stem(name: str) -> str:
    """The name without its digits, which the columns of one numbered vector share."""
    return re.sub(r"\d+", "", plain_name(name))


def series_of(name: str) -> str:
    """The name up to its first digit, which episode_3 and episode_10 share."""
    return re.split(r"\d", name.lower(), maxsplit=1)[0]


def natural_order(name: object) -> list[int | str]:
    """A sort key that puts obs_10 after obs_2."""
    parts = re.split(r"([0-9]{1,18})", str(name).lower())
    return [int(part) if place % 2 else part for place, part in enumerate(parts)]


def listed(names: Sequence[str]) -> str:
    shown = [repr(name[:40]) for name in names[:_MOST_SHOWN]]
    return ", ".join(shown + ["..."] * (len(names) > _MOST_SHOWN)) or "nothing"


def _numbers_in_order(names: list[str]) -> list[str]:
    """Keep the file's order, but sort names that differ only in their numbers."""
    by_stem: dict[str, list[str]] = {}
    for name in sorted(names, key=natural_order, reverse=True):
        by_stem.setdefault(stem(name), []).append(name)
    return [by_stem[stem(name)].pop() for name in names]


def _members(file: object, names: Sequence[str], prefix: str) -> dict[str, list[str]]:
    """The columns of each member under a prefix: obs, obs_0, obs[0], obs_speed or obs/arm_0."""
    spelt = prefix.replace("_", "[ _-]")
    pattern = re.compile(
        rf"{spelt}(?:[ _./-](.*?[^\d _.\[(-]))??[ _./\[(-]*(\d{{1,9}})?[\])]?", re.I
    )
    found: dict[str, list[tuple[int, str]]] = {}
    keys, own_keys = [], {}
    for name in names:
        # Within an array's path, digits are part of a member's key.
        head, slash, path = name.strip().partition("/")
        if slash and plain_name(head) == prefix:
            found.setdefault(path, []).append((0, name))
            keys.append(path)
            own_keys[name] = path
        elif match := pattern.fullmatch(name.strip()):
            found.setdefault(match[1] or "", []).append((int(match[2] or 0), name))
            keys.append(match[1] or "")
            own_keys[name] = name.strip()[match.start(1) :]
    members = {key: sorted(x) for key, x in found.items()}
    for numbered in [members[""]] if "" in members else members.values():
        numbers = [number for number, _ in numbered]
        if len(set(numbers)) < len(numbers) and len({plain_name(x) for _, x in numbered}) == 1:
            continue  # find_roles reports a repeated name
        start = min(numbers[0], 1)
        if len(numbers) > 1 and numbers != list(range(start, start + len(numbers))):
            raise InputError(
                f"In {file}, the numbers of {listed([x for _, x in numbered])} have a gap or a "
                "repeat. Restore the missing column, or list the right ones with --columns."
            )
    if "" not in members and len(list(groupby(keys))) > len(members):
        # To gather x1, y1, x2, y2 into x and y would change their order.
        in_file = [name for name in names if name in own_keys]
        return {own_keys[name]: [name] for name in _numbers_in_order(in_file)}
    return {key: [name for _, name in numbered] for key, numbered in members.items()}


@cache
def plain_name(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().lower())
