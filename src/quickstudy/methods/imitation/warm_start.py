"""`--init`: another run's policy, with its normalizer, as the start of a new run."""

from typing import Any

import equinox as eqx
import jax

from quickstudy.core.errors import InputError
from quickstudy.core.family import Family
from quickstudy.core.options import flag
from quickstudy.core.protocols import Algorithm
from quickstudy.learning.actors import NetworkActor, PolicyActor
from quickstudy.methods.actor_critic import with_std_floor
from quickstudy.methods.on_policy import Start
from quickstudy.runs.agent import Agent, agent_for
from quickstudy.sampling.request import run_key


def network_settings(source: Agent) -> dict[str, Any]:
    """The options that shape the source's policy, which the new run must share."""
    settings = _shape(source.algorithm, _plain_actor(source))
    return {name: value for name, value in settings.items() if value or "normalize" in name}


def start_from(source: Agent, algorithm: Algorithm[Any], family: Family, reset_std: bool) -> Start:
    source = agent_for(source, family)
    actor = _plain_actor(source)
    fresh: Any = algorithm.actor(algorithm.init(family.spec, run_key(0, "init")))
    theirs, ours = _shape(source.algorithm, actor), _shape(algorithm, fresh)
    for name in theirs:
        if theirs[name] != ours[name]:
            fix = "Make them agree." if hasattr(algorithm, name) else "Use ppo."
            raise InputError(
                f"The policy of --init has {flag(name)} {theirs[name] or 'off'}, and this run "
                f"{ours[name] or 'off'}. {fix}"
            )

    # The arrays alone are taken, so that the new run's own --min-std holds.
    policy = jax.tree.unflatten(jax.tree.structure(fresh.policy), jax.tree.leaves(actor.policy))
    if reset_std and policy.head.log_std is not None:
        policy = eqx.tree_at(lambda each: each.head.log_std, policy, fresh.policy.head.log_std)
    learner = getattr(getattr(source.state, "trpo", source.state), "learner", None)
    critic = learner and (learner.critic.parameters, learner.returns)
    return Start(with_std_floor(policy), actor.normalizer.settled(), critic)


def _plain_actor(source: Agent) -> Any:
    actor = source._method.actor(source.state)
    if not isinstance(actor, PolicyActor | NetworkActor):
        raise InputError(
            f"--init cannot take the policy of {source._config.algorithm}, which is another kind "
            "of network. Record it with `quickstudy demos record`, and clone that with bc."
        )
    return actor


def _shape(algorithm: Any, actor: Any) -> dict[str, Any]:
    names = ("hidden_sizes", "activation", "normalize_observations")
    gru = getattr(actor.policy, "gru", None)
    memory = {"recurrent": gru is not None, "memory_size": gru and gru.size}
    return {name: getattr(algorithm, name) for name in names} | memory
