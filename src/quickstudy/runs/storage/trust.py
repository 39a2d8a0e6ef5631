"""Remember which code this user has named, so that a stranger's run cannot execute other code."""

import contextlib
import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import platformdirs

from quickstudy.core.errors import InputError
from quickstudy.core.user_code import pin_reference
from quickstudy.plants.recipe import Recipe
from quickstudy.runs.storage.config import literals_to_json, recipe_to_json


class NamedCode(NamedTuple):
    """A reference to code, with its arguments. Editing the file does not revoke the trust."""

    name: str
    import_path: str | None
    arguments: Mapping[str, Any]


def environment_code(recipe: Recipe, task: Mapping[str, Any] | None = None) -> NamedCode | None:
    """The code that a recipe would run. None if it only builds a registered environment."""
    written = recipe_to_json(recipe)
    arguments = {part: written[part] for part in ("env_args", "vary", "vary_ood")}
    arguments["task"] = literals_to_json(task or {})
    for name, cells in recipe.conditions.columns.items() if recipe.conditions else ():
        texts = sorted({cell for cell in cells if isinstance(cell, str)})
        arguments.setdefault("conditions", {})[name] = " ".join(texts) or "numbers"
    # A registered environment's argument can name a module too, as `env_id="module:Id"` does.
    texts = [recipe.env, *(text for part in arguments.values() for text in part.values())]
    if recipe.env is None or not any(":" in text for text in texts):
        return None
    return NamedCode(recipe.env, recipe.import_path, {k: v for k, v in arguments.items() if v})


def algorithm_code(
    name: str, import_path: str | None, options: Mapping[str, Any]
) -> NamedCode | None:
    return NamedCode(name, import_path, options) if ":" in name else None


def baseline_code(reference: str | None) -> NamedCode | None:
    return NamedCode(*pin_reference(reference), {}) if reference else None


def remember(code: NamedCode | None) -> None:
    if code is not None:
        with contextlib.suppress(OSError):  # without a home folder, --trust still works
            marker = _marker(code)
            marker.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            marker.touch()


def require_trust(code: NamedCode | None, named_by: str, granted: bool) -> None:
    if granted:
        remember(code)
    elif code is not None and not os.path.exists(_marker(code)):  # noqa: PTH110, never raises
        folder = f" from {code.import_path!r}" if code.import_path else ""
        arguments = f" with {json.dumps(code.arguments, default=repr)}" if code.arguments else ""
        raise InputError(
            f"{named_by} would run {code.name!r}{folder}{arguments}, which you have not named "
            "before. If you trust that code, pass --trust."
        )


def _marker(code: NamedCode) -> Path:
    root = os.environ.get("QUICKSTUDY_DATA_DIR") or platformdirs.user_data_dir("quickstudy")
    digest = hashlib.sha256(json.dumps(code, sort_keys=True, default=repr).encode())
    return Path(root) / "trusted" / digest.hexdigest()
