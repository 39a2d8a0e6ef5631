"""The smallest options with which each algorithm still does all of its work."""

import dataclasses

from quickstudy.learning.registry import algorithm_class

_SIZES = {
    "hidden_sizes": (4,),
    "meta_batch_size": 2,
    "fast_batch_size": 2,
    "num_envs": 2,
    "rollout_steps": 4,
    "updates": 2,
    "epochs": 2,
    "batch_episodes": 2,
    "batch_size": 4,
    "warmup_steps": 4,
    "update_every": 8,
    "iteration_steps": 8,
    "train_tasks": 2,
    "encoder_sizes": (4,),
    "recovery_steps": 2,
    "position": ("0", "1"),
    "num_skills": 2,
    "period": 2,
}


def own_fields(name):
    return [x for x in dataclasses.fields(algorithm_class(name)) if "derived" not in x.metadata]


def small_options(name):
    return {field.name: _SIZES[field.name] for field in own_fields(name) if field.name in _SIZES}
