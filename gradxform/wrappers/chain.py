"""`chain`: transforms in sequence."""

from gradxform.engine.chain import join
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
    stage = join(map(as_stage, txs))
    route = Plan.for_any_tree(stage).routes[""]
    names = [name for role, name in route if role == "record"]
    if len(set(names)) < len(names):
        raise ValueError(f"This chain records the norms {names}. Give each its own `name`.")
    return stage
