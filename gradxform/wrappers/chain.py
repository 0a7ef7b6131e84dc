"""`chain`: transforms in sequence."""

from gradxform.engine.chain import Chain
from gradxform.engine.order import check_order
from gradxform.engine.pipeline import Pipeline
from gradxform.engine.plan import Plan
from gradxform.engine.stage import Stage
from gradxform.interop.transformation import Transform, as_stage, transformation


@transformation
def chain(*txs: Transform) -> Stage:
    """Apply gradxform transforms, optax transforms and rules in order.

    Neighbouring gradxform transforms become one sequence with one state.

    >>> tx = gx.chain(gx.clip_by_global_norm(1.0), gx.sgd(0.5), optax.scale(0.5))
    >>> float(tx.update(8.0, tx.init(0.0))[0])
    -0.25
    """
    stages: list[Stage] = []
    for stage in map(as_stage, txs):
        for part in stage.stages if isinstance(stage, Chain) else [stage]:
            if stages and isinstance(last := stages[-1], Pipeline) and isinstance(part, Pipeline):
                stages[-1] = Pipeline(last.rules + part.rules, last.storages + part.storages)
            else:
                stages.append(part)
    whole = Chain(tuple(stages)) if len(stages) > 1 else stages[0] if stages else Pipeline.of()

    plan = Plan.for_any_tree(whole)
    check_order(plan.routes.values(), is_complete=False)
    end = max((i for i, stage in enumerate(stages) if not _only_records(stage)), default=0)
    earlier = [inside for part in plan.inside[:end] for inside, _ in part.walk()]
    if any(role == "weights" for part in earlier for role, _, _ in part.stage.roles(part)):
        raise ValueError(
            "A transform after `average` or `schedule_free` would change the step that it has "
            "followed. Put the wrapper around the whole chain."
        )
    names = [name for role, name in plan.routes[""] if role == "record"]
    if names.count("leaves") > 1:
        raise ValueError("This chain has two monitors. Put one `monitor` around the whole chain.")
    if len(set(names)) < len(names):
        raise ValueError(f"This chain records the norms {names}. Give each its own `name`.")
    return whole


def _only_records(stage: Stage) -> bool:
    """Whether a stage passes on every update as it is."""
    return isinstance(stage, Pipeline) and all(rule.role == "record" for rule in stage.rules)
