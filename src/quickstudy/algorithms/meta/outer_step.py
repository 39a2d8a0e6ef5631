"""The TRPO step on the meta-parameters, which MAML and Meta-SGD share."""

from dataclasses import dataclass

from quickstudy.algorithms.meta.inner_loop import InnerOptions, Round, State
from quickstudy.algorithms.meta.meta_objective import Learner, MetaObjective, Trial
from quickstudy.algorithms.options import TrustRegionOptions
from quickstudy.core.options import option
from quickstudy.core.types import Array, Metrics
from quickstudy.ops.flat import flatten
from quickstudy.ops.trust_region import trust_region_step


@dataclass(frozen=True, kw_only=True)
class OuterOptions(TrustRegionOptions, InnerOptions):
    first_order: bool = option(False, "treat the inner gradient as a constant")


def outer_step(
    options: OuterOptions, state: State, rounds: list[Round], credits: Array | None = None
) -> tuple[State, Metrics]:
    """`credits` are E-MAML's, one for each task."""
    *supports, query = rounds
    trials = Trial(
        tuple(support.batch for support in supports),
        tuple(support.gradient for support in supports if support.gradient is not None),
        query.batch,
        credits,
    )
    vector, layout = flatten((state.policy, state.rates))
    learner = Learner(vector, layout, options.inner_lr, options.first_order)
    objective = MetaObjective(learner, trials, options.curvature_fraction)
    step = trust_region_step(
        vector,
        objective.loss,
        objective.gradient,
        objective.curvature_product,
        objective.loss_and_kl,
        max_kl=options.max_kl,
        cg_steps=options.cg_steps,
        damping=options.cg_damping,
    )
    policy, rates = layout.unflatten(step.parameters)
    metrics = {"kl": step.kl, "step_fraction": step.fraction}
    return state._replace(policy=policy.with_std_floor(), rates=rates), metrics
