"""Meta-reinforcement learning on your own simulator.

Names load on first use, so that workers and `quickstudy --help` never import JAX.
"""

import os
import signal
import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from quickstudy.actors.basic import RandomActor as RandomActor
    from quickstudy.agents.agent import Agent as Agent
    from quickstudy.agents.agent import load as load
    from quickstudy.agents.controller import Controller as Controller
    from quickstudy.algorithms.actor_critic.a2c import A2C as A2C
    from quickstudy.algorithms.actor_critic.ppo import PPO as PPO
    from quickstudy.algorithms.actor_critic.trpo import TRPO as TRPO
    from quickstudy.algorithms.hierarchy.manager import Manager as Manager
    from quickstudy.algorithms.hierarchy.skills import Skills as Skills
    from quickstudy.algorithms.imitation.bc import BC as BC
    from quickstudy.algorithms.imitation.mcpo import MCPO as MCPO
    from quickstudy.algorithms.meta.belief import Belief as Belief
    from quickstudy.algorithms.meta.maml import MAML as MAML
    from quickstudy.algorithms.meta.meta_sgd import MetaSGD as MetaSGD
    from quickstudy.algorithms.meta.pearl import PEARL as PEARL
    from quickstudy.algorithms.meta.promp import ProMP as ProMP
    from quickstudy.algorithms.meta.reptile import Reptile as Reptile
    from quickstudy.algorithms.meta.rl2 import RL2 as RL2
    from quickstudy.algorithms.meta.tesp import TESP as TESP
    from quickstudy.algorithms.off_policy.ddpg import DDPG as DDPG
    from quickstudy.algorithms.off_policy.dqn import DQN as DQN
    from quickstudy.algorithms.off_policy.sac import SAC as SAC
    from quickstudy.algorithms.off_policy.td3 import TD3 as TD3
    from quickstudy.core.capabilities import Capabilities as Capabilities
    from quickstudy.core.errors import InputError as InputError
    from quickstudy.core.errors import QuickstudyWarning as QuickstudyWarning
    from quickstudy.core.errors import RunError as RunError
    from quickstudy.core.protocols import Actor as Actor
    from quickstudy.core.protocols import Algorithm as Algorithm
    from quickstudy.core.protocols import Collect as Collect
    from quickstudy.core.protocols import TaskFamily as TaskFamily
    from quickstudy.core.types import Percept as Percept
    from quickstudy.core.types import PerTask as PerTask
    from quickstudy.core.types import Plan as Plan
    from quickstudy.core.types import Rollout as Rollout
    from quickstudy.core.types import Spec as Spec
    from quickstudy.data.demos.episodes import Episode as Episode
    from quickstudy.data.demos.reading import read_episodes as read_episodes
    from quickstudy.envs.adapters.compiled.compiled_env import CompiledEnv as CompiledEnv
    from quickstudy.envs.adapters.fmu.fmu_env import FmuEnv as FmuEnv
    from quickstudy.envs.adapters.mujoco.mujoco_env import MujocoEnv as MujocoEnv
    from quickstudy.envs.adapters.teams.simpy_env import SimPyEnv as SimPyEnv
    from quickstudy.envs.tasks.distributions import choice as choice
    from quickstudy.envs.tasks.distributions import loguniform as loguniform
    from quickstudy.envs.tasks.distributions import normal as normal
    from quickstudy.envs.tasks.distributions import scale as scale
    from quickstudy.envs.tasks.distributions import uniform as uniform
    from quickstudy.evaluation.evaluate import evaluate as evaluate
    from quickstudy.evaluation.results import Evaluation as Evaluation
    from quickstudy.experiments.configure import preset as preset
    from quickstudy.experiments.tasks import tasks as tasks
    from quickstudy.sampling.sampler import Sampler as Sampler
    from quickstudy.studies.study import study as study
    from quickstudy.training.start import resume as resume
    from quickstudy.training.start import train as train

_PUBLIC = {
    "algorithms.actor_critic.a2c": ["A2C"],
    "algorithms.actor_critic.ppo": ["PPO"],
    "algorithms.meta.belief": ["Belief"],
    "algorithms.meta.rl2": ["RL2"],
    "algorithms.actor_critic.trpo": ["TRPO"],
    "algorithms.meta.tesp": ["TESP"],
    "algorithms.meta.maml": ["MAML"],
    "algorithms.meta.meta_sgd": ["MetaSGD"],
    "algorithms.meta.promp": ["ProMP"],
    "algorithms.meta.reptile": ["Reptile"],
    "algorithms.hierarchy.manager": ["Manager"],
    "algorithms.hierarchy.skills": ["Skills"],
    "algorithms.imitation.bc": ["BC"],
    "algorithms.imitation.mcpo": ["MCPO"],
    "algorithms.off_policy.ddpg": ["DDPG"],
    "algorithms.off_policy.dqn": ["DQN"],
    "algorithms.meta.pearl": ["PEARL"],
    "algorithms.off_policy.sac": ["SAC"],
    "algorithms.off_policy.td3": ["TD3"],
    "core.capabilities": ["Capabilities"],
    "core.errors": ["InputError", "QuickstudyWarning", "RunError"],
    "core.protocols": ["Actor", "Algorithm", "Collect", "TaskFamily"],
    "core.types": ["Percept", "PerTask", "Plan", "Rollout", "Spec"],
    "data.demos.episodes": ["Episode"],
    "data.demos.reading": ["read_episodes"],
    "envs.adapters.compiled.compiled_env": ["CompiledEnv"],
    "envs.tasks.distributions": ["choice", "loguniform", "normal", "scale", "uniform"],
    "envs.adapters.teams.simpy_env": ["SimPyEnv"],
    "envs.adapters.fmu.fmu_env": ["FmuEnv"],
    "envs.adapters.mujoco.mujoco_env": ["MujocoEnv"],
    "actors.basic": ["RandomActor"],
    "agents.agent": ["Agent", "load"],
    "agents.controller": ["Controller"],
    "evaluation.evaluate": ["evaluate"],
    "evaluation.results": ["Evaluation"],
    "experiments.configure": ["preset"],
    "experiments.tasks": ["tasks"],
    "studies.study": ["study"],
    "training.start": ["resume", "train"],
    "sampling.sampler": ["Sampler"],
}
_MODULE_OF = {name: module for module, names in _PUBLIC.items() for name in names}

__all__ = sorted(_MODULE_OF)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'quickstudy' has no attribute {name!r}")
    return getattr(import_module(f"quickstudy.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return __all__


def _is_the_command() -> bool:
    program = sys.orig_argv[-len(sys.argv)] if sys.argv[:1] == ["-m"] else "".join(sys.argv[:1])
    return program.rpartition(os.sep)[2] == __name__


if _is_the_command():
    # Until it is ready for Ctrl-C, that ends it without a traceback. It registers the ids later.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
else:
    import_module("quickstudy.envs.names").register_with_gymnasium()
