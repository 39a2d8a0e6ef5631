"""TESP's actor: one policy for all tasks, which reads the task's embedding."""

import equinox as eqx
from jaxtyping import Array, Float, PRNGKeyArray

from quickstudy.core.types import Percept, PerTask
from quickstudy.nets.distributions import choose
from quickstudy.nets.normalizer import Normalizer
from quickstudy.nets.policy import Policy, policy_inputs
from quickstudy.nets.task_encoder import conditioned


class EmbeddingActor(eqx.Module):
    policy: Policy
    normalizer: Normalizer
    embedding: Float[Array, " embedding"] | PerTask[Float[Array, "tasks embedding"]]
    deterministic: bool = eqx.field(static=True, default=False)

    def initial_memory(self) -> None:
        return None

    def act(
        self, memory: None, percept: Percept, key: PRNGKeyArray
    ) -> tuple[Array, None, dict[str, Array]]:
        assert not isinstance(self.embedding, PerTask), "the sampler hands each slot its own task's"
        inputs = policy_inputs(self.normalizer, percept.obs, self.policy.mask_span)
        distribution = conditioned(self.policy, self.embedding, inputs)
        action, log_prob = choose(distribution, key, self.deterministic, percept.action_mask)
        return action, None, {"log_prob": log_prob}
