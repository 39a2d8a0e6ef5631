"""A run's settings: what the user chose beats the preset, which beats the defaults."""

from collections.abc import Mapping
from typing import Any

from quickstudy.core.errors import InputError
from quickstudy.core.extensions import extension
from quickstudy.core.options import field_names
from quickstudy.core.protocols import Algorithm, TaskFamily
from quickstudy.core.user_code import pin_reference
from quickstudy.learning.registry import (
    algorithm_class,
    builtin_name,
    check_algorithm_class,
    make_algorithm,
)
from quickstudy.plants.families import require_known
from quickstudy.plants.recipe import Recipe, recipe_of
from quickstudy.runs.settings import Settings, UsedPreset, agent_of, layered, with_preset
from quickstudy.runs.storage.config import Inputs


def preset(algorithm: str | type, env: str | TaskFamily, **options: Any) -> Algorithm[Any]:
    """The algorithm as `quickstudy train` sets it up for this environment, with these `options`.

    `train` takes the preset's budget and validation from it too. Without a preset for the pair, it
    has the defaults.
    """
    if not isinstance(algorithm, str | type):
        raise InputError('Give the algorithm by name or as a class, such as "maml" or qs.MAML.')
    cls = algorithm_class(*pin_reference(algorithm)) if isinstance(algorithm, str) else algorithm
    check_algorithm_class(cls)
    if isinstance(env, str):
        require_known(recipe := Recipe(env).pinned())  # or a misspelt name would get the defaults
    else:
        recipe = recipe_of(env)
    used = preset_for(cls, recipe, options)
    made = make_algorithm(cls, _options_of(cls, used.values) | options)
    if used.name is None:
        return made
    return with_preset(made, UsedPreset(used.name, {**used.values, **options}))


def configure(
    reference: tuple[str, str | None], recipe: Recipe, chosen: Mapping[str, Any], inputs: Inputs
) -> Settings:
    """`reference` is the algorithm's name and the path to import it from."""
    (name, import_path), cls = reference, algorithm_class(*reference)
    used = preset_for(cls, recipe, chosen)
    shape = {} if inputs.init is None else extension("network_settings")(agent_of(inputs.init))
    values = layered(used.values, shape, chosen)
    settings = Settings.of(make_algorithm(cls, _options_of(cls, values)), values, inputs, used.name)
    return settings._replace(name=name, import_path=import_path)


def usual_option(
    reference: tuple[str, str | None], recipe: Recipe, chosen: Mapping[str, Any], name: str
) -> Any:
    """The preset's value or else the default, or None if the algorithm has no such option."""
    cls = algorithm_class(*reference)
    return preset_for(cls, recipe, chosen).values.get(name, getattr(cls, name, None))


def preset_for(cls: type, recipe: Recipe, chosen: Mapping[str, Any]) -> UsedPreset:
    """Only the published methods have presets. `belief` must work on its defaults, and a user's
    class, even a subclass, keeps the defaults that its author chose."""
    found = None
    if (name := builtin_name(cls)) not in (None, "belief"):
        found = extension("find_preset")(name, recipe.env, recipe.env_args, chosen)
    return UsedPreset(found.name, found.settings) if found else UsedPreset(None, {})


def _options_of(cls: type, values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: values[name] for name in field_names(cls) if name in values}
