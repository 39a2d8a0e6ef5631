"""`--config`: a TOML file of flags, or a run's `config.json`."""

import tomllib
from collections.abc import Collection, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

from quickstudy.cli.options import typed_recipe
from quickstudy.core.errors import InputError, suggestion
from quickstudy.core.files import read_json, read_text
from quickstudy.core.options import flag, flagged_fields
from quickstudy.core.user_code import pin_reference
from quickstudy.plants.recipe import Recipe
from quickstudy.runs.storage.config import config_from_json

RECIPE_KEYS = ("env", *flagged_fields(Recipe))


class ConfigFile(NamedTuple):
    path: str = ""
    algorithm: str | None = None
    algorithm_import_path: str | None = None
    options: Mapping[str, Any] = MappingProxyType({})  # a run's algorithm options; none from TOML
    recipe: Recipe = Recipe(None)
    settings: Mapping[str, Any] = MappingProxyType({})
    preset: str | None = None  # the preset that a run's settings came from


def read_config_file(name: str) -> ConfigFile:
    if not name:
        raise InputError("--config is empty. Name a file or a run, or leave it out.")
    path = Path(name).expanduser()
    path = path / "config.json" if path.is_dir() else path
    text = read_text(path)
    if not text.strip():
        raise InputError(f"{name} is empty. Put options in it, or leave --config out.")
    if path.suffix.lower() != ".json" and not text.lstrip().startswith("{"):
        return _from_toml(name, text)
    config = config_from_json(read_json(path), name)
    groups = vars(config.run) | vars(config.budget) | config.layout.relaunched().settings()
    settings = {key: x for key, x in (groups | vars(config.inputs)).items() if x is not None}
    options = dict(config.options)
    return ConfigFile(
        name,
        config.algorithm,
        config.algorithm_import_path,
        options,
        config.recipe,
        settings | options,
        config.preset,
    )


def with_known_settings(
    file: ConfigFile, subject: str, known: Collection[str], aliases: Mapping[str, str]
) -> ConfigFile:
    settings = {}
    for written, value in file.settings.items():
        key = aliases.get(written, written)
        if key not in known:
            offer = suggestion(flag(key), map(flag, known))
            raise InputError(f"{file.path} sets {flag(key)}, which {subject} does not have.{offer}")
        if key in settings:
            raise InputError(f"{file.path} gives {flag(key)} twice, under two names. Keep one.")
        settings[key] = value
    return file._replace(settings=settings)


def _from_toml(name: str, text: str) -> ConfigFile:
    try:
        table = tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(
            f'{name} is not TOML: {error}. Write lines such as activation = "relu".'
        ) from error
    settings: dict[str, Any] = {}
    for key, value in table.items():
        setting = key.strip().lower().removeprefix("--").replace("-", "_")
        if setting in settings:
            raise InputError(f"{name} gives {flag(setting)} twice. Keep one.")
        settings[setting] = value

    for key in ("algorithm", "env", "out"):
        if not isinstance(settings.get(key, ""), str):
            raise InputError(f"In {name}, {key} must be text in quotes.")
    for key in ("vary", "vary_ood"):
        if isinstance(settings.get(key), dict):
            settings[key] = _with_dotted_keys(settings[key])
    recipe = typed_recipe(settings, f"In {name}, ")
    settings = {key: x for key, x in settings.items() if key not in RECIPE_KEYS}
    algorithm, import_path = pin_reference(settings.pop("algorithm", ""))
    return ConfigFile(name, algorithm or None, import_path, {}, recipe.pinned(), settings)


def _with_dotted_keys(table: dict[str, Any]) -> dict[str, Any]:
    """Flatten nested tables, since TOML reads the key model.mass as a table within a table."""
    flat: dict[str, Any] = {}
    for key, value in table.items():
        inner = _with_dotted_keys(value) if isinstance(value, dict) else {"": value}
        flat |= {f"{key}.{path}".rstrip("."): item for path, item in inner.items()}
    return flat
