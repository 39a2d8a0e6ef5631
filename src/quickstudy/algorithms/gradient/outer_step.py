"""The TRPO step on the meta-parameters, which MAML and Meta-SGD share."""

from dataclasses import dataclass

from quickstudy.algorithms.gradient.inner_loop import InnerOptions, Round, State
from quickstudy.algorithms.gradient.meta_objective import Learner, MetaObjective, Trial
from quickstudy.core.options import option
from quickstudy.core.types import Metrics
from quickstudy.ops.flat import flatten
from quickstudy.ops.trust_region import trust_region_step


@dataclass(frozen=True, kw_only=True)
class OuterOptions(InnerOptions):
    first_order: bool = option(False, "treat the inner gradient as a constant")
    max_kl: float = option(0.01, "trust region, on the adapted policies", above=0)
    cg_steps: int = option(10, "conjugate-gradient steps", at_least=1, at_most=1000)
    cg_damping: float = option(0.01, "added to the curvature's diagonal", at_least=0)
    curvature_fraction: float = option(
        0.1, "share of the steps on which the curvature is estimated", above=0, at_most=1
    )


def outer_step(options: OuterOptions, state: State, rounds: list[Round]) -> tuple[State, Metrics]:
    *supports, query = rounds
    trials = Trial(
        tuple(support.batch for support in supports),
        tuple(support.gradient for support in supports if support.gradient is not None),
        query.batch,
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
