"""belief: estimate the task by supervision, and act on the estimate.

Training knows each trial's true task θ. So an estimator learns a posterior over θ from the steps
so far, by maximum likelihood, and a policy is given the posterior's mean and spread. The policy
learns by the gradient through a model of the plant, or from critics. All of them learn from
replayed trials. Adapting changes no weight.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray

from quickstudy.belief import controls
from quickstudy.belief.actor import BeliefActor, BeliefState
from quickstudy.belief.iteration import iterate
from quickstudy.belief.options import Options, has_model, replayed_rows, schedule_for
from quickstudy.belief.state import State, initial_state
from quickstudy.belief.tuning import TUNING
from quickstudy.core.options import Unchosen
from quickstudy.core.protocols import Capabilities, Collect
from quickstudy.core.specifications import Specifications
from quickstudy.core.tasks import Task
from quickstudy.core.types import Metrics, Percept, PerTask, Plan, Rollout, Spec
from quickstudy.learning.arrays import as_rows, tree_where
from quickstudy.learning.replay import row_bytes
from quickstudy.sampling.jax_setup import quick_jit


@dataclass(frozen=True, kw_only=True)
class Belief(Options):
    """Estimates the conditions from the steps so far, and acts on that. It needs few steps."""

    capabilities = Capabilities(
        squashes=True,
        images=False,
        masks=True,
        needs_tasks=True,
        reads_tasks=True,
        hides_reward=True,
        samples=False,
        controls={"non-adapting": {"knows": "nothing"}, "oracle": {"knows": "truth"}},
        takes_baseline=True,
        adapts_to_recorded=True,
    )

    def paced(self, spec: Spec, steps: float, step_seconds: Callable[[], float]) -> "Belief":
        """With more updates for each step, where steps are few or take long."""
        if not (isinstance(self.updates_per_step, Unchosen) and has_model(self, spec)):
            return self
        usual = TUNING.with_model.updates_per_step
        for_budget = min(TUNING.least_updates / steps, TUNING.max_budget_ratio)
        for_cost = min(step_seconds() / TUNING.update_seconds, TUNING.max_cost_ratio)
        # A power of two, so that timings which differ a little give the same run.
        doublings = math.floor(math.log2(max(for_budget, for_cost, usual) / usual))
        return replace(self, updates_per_step=usual * 2**doublings)

    def plan(self, spec: Spec) -> Plan:
        schedule, adapts = schedule_for(self, spec), self.knows == "estimate"
        asked = Specifications.of(self, spec) if spec.names else Specifications()
        row = (3 + has_model(self, spec)) * row_bytes(spec)  # a row has the recent steps too
        units = sum(self.hidden_sizes)
        networks = 100 * (units + self.batch_size) * (row // 4 + units)
        networks += has_model(self, spec) * row**2  # the matrix that advances a history
        new_rows = (1 + TUNING.warm_up_iterations) * schedule.most_steps
        return Plan(
            schedule.trials,
            episodes=1,
            stages=int(adapts),
            memory_bytes=networks
            + replayed_rows(self, spec) * (6 * row + 3000)
            + 4 * new_rows * row,
            trial=adapts,
            iterations=75,
            replay_bytes=(self.buffer_size + 2 * new_rows) * row,
            rounds=schedule.quota,
            warm_up_episodes=TUNING.warm_up_iterations * schedule.trials * schedule.quota,
            info=asked.info_fields,
            keeps_last=bool(asked.soft_limits),
            frugal=True,
            told_task=self.knows == "truth",
            other_steps=schedule.short_steps,
            fewest_steps=schedule.steps,
        )

    def init(self, spec: Spec, key: PRNGKeyArray) -> State:
        return initial_state(self, spec, key)

    def iterate(self, state: State, collect: Collect, key: PRNGKeyArray) -> tuple[State, Metrics]:
        return iterate(self, state, collect, key)

    def adapt(
        self, state: State, collect: Collect, tasks: Sequence[Task], key: PRNGKeyArray
    ) -> State:
        """Play one episode, and keep its evidence."""
        episodes = collect.episodes(self.actor(state), tasks, key, slots=1)
        return self._adapt_to_recorded(state, as_rows(episodes))

    def actor(self, state: State, deterministic: bool = False) -> BeliefActor:
        return state.actor(state.routes[0])

    def _started_from(self, state: State, source: controls.Source) -> State:
        return controls.as_control(self, state, source)

    def _adapt_to_recorded(self, state: State, episodes: Rollout) -> State:
        start, count = state.start, len(episodes.valid)
        if isinstance(start, BeliefState):
            start = PerTask(jax.tree.map(lambda x: np.repeat(x[None], count, axis=0), start))
        actor = self.actor(state).apart_from_start()[0]
        steps = episodes._replace(extras={}, memory=None)
        return state._replace(start=PerTask(_memory_after(actor, start.value, steps)))


@quick_jit
def _memory_after(actor: BeliefActor, start: BeliefState, episodes: Rollout) -> BeliefState:
    @jax.vmap  # inside the scan, which is quicker to trace
    def step(memory: BeliefState, row: Rollout) -> tuple[BeliefState, None]:
        result = Percept(jnp.nan_to_num(row.final_obs), row.reward, row.terminated | row.truncated)
        after = actor.doubted(actor.perceived(actor.acted(memory, row.obs, row.action), result))
        return tree_where(row.valid, after, memory), None

    return jax.lax.scan(step, start, jax.tree.map(lambda x: x.swapaxes(0, 1), episodes))[0]
