"""A meta-learner of your own: first-order CAVIA (Zintgraf et al. 2019), for continuous actions.

    quickstudy train examples/cavia.py:CAVIA navigation

The policy reads a small context beside the observation. Adapting is a gradient step on the context
alone, and meta-training teaches the network what such a context means.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax

import quickstudy as qs


class Policy(NamedTuple):
    layers: list[eqx.nn.Linear]
    context: Any  # zeros, or once adapted a qs.PerTask
    std: float = 0.5

    def mean(self, obs):
        x = jnp.concatenate([obs, self.context])
        for layer in self.layers[:-1]:
            x = jnp.tanh(layer(x))
        return self.layers[-1](x)

    def initial_memory(self):
        return None

    def act(self, memory, percept, key):
        mean = self.mean(percept.obs)
        return mean + self.std * jax.random.normal(key, mean.shape), memory, {}


def objective(layers, context, rollout):
    """REINFORCE on one task's [episodes, steps]. The other episodes are the baseline."""
    to_go = jax.lax.cumsum(rollout.reward, axis=1, reverse=True)
    advantage = jax.nn.standardize(to_go, axis=0)
    means = jax.vmap(jax.vmap(Policy(layers, context).mean))(rollout.obs)
    return -jnp.mean(advantage * jnp.square(rollout.action - means).sum(-1), where=rollout.valid)


@dataclass(frozen=True)
class CAVIA:
    meta_batch_size: int = 20
    fast_batch_size: int = 20
    context_size: int = 4
    learning_rate: float = 0.01

    def plan(self, spec):
        if min(vars(self).values()) <= 0 or self.fast_batch_size < 2:
            raise qs.InputError("CAVIA's options must be above 0, and --fast-batch-size above 1.")
        if spec.action.policy_action[1] != jnp.float32:
            raise qs.InputError("CAVIA needs continuous actions.")
        return qs.Plan(self.meta_batch_size, self.fast_batch_size, stages=1, iterations=100)

    def init(self, spec, key):
        sizes = (spec.observation.size + self.context_size, 32, 32, spec.action.size)
        keys = jax.random.split(key, 3)
        layers = [eqx.nn.Linear(sizes[n], sizes[n + 1], key=keys[n]) for n in range(3)]
        moments = optax.adam(self.learning_rate).init(layers)
        return {"layers": layers, "moments": moments, "context": jnp.zeros(self.context_size)}

    def actor(self, state, deterministic=False):
        policy = Policy(state["layers"], state["context"])
        return policy._replace(std=0.0) if deterministic else policy

    def adapt(self, state, collect, tasks, key):
        rollout = collect.episodes(self.actor(state), tasks, key, slots=self.fast_batch_size)
        return state | {"context": self.inner_step(state["layers"], state["context"], rollout)}

    def iterate(self, state, collect, key):
        keys, slots = jax.random.split(key, 3), self.fast_batch_size
        tasks = collect.draw(self.meta_batch_size, keys[0])
        before = collect.episodes(self.actor(state), tasks, keys[1], slots=slots)
        contexts = self.inner_step(state["layers"], state["context"], before)
        after = collect.episodes(Policy(state["layers"], contexts), tasks, keys[2], slots=slots)
        first, last = (each.reward.sum(axis=-1).mean() for each in (before, after))
        return self.outer_step(state, contexts, after), {"return_before": first, "return": last}

    @eqx.filter_jit
    def inner_step(self, layers, context, rollout):
        is_shared = not isinstance(context, qs.PerTask)
        contexts = jnp.tile(context, (len(rollout.obs), 1)) if is_shared else context.value
        steps = jax.vmap(jax.grad(objective, 1), (None, 0, 0))(layers, contexts, rollout)
        return qs.PerTask(contexts + steps / (jnp.linalg.norm(steps, axis=1, keepdims=True) + 1e-8))

    @eqx.filter_jit
    def outer_step(self, state, contexts, rollout):
        def loss(layers):
            return -jax.vmap(objective, (None, 0, 0))(layers, contexts.value, rollout).mean()

        gradient = jax.grad(loss)(state["layers"])
        updates, moments = optax.adam(self.learning_rate).update(gradient, state["moments"])
        return state | {"layers": optax.apply_updates(state["layers"], updates), "moments": moments}
