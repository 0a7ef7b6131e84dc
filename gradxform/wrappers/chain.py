"""`chain`: transforms in sequence."""

from typing import Any

from gradxform.engine.chain import join
from gradxform.engine.pipeline import Pipeline
from gradxform.engine.rule import Rule
from gradxform.engine.stage import Stage, find, walk
from gradxform.interop.transformation import as_stage, transformation


@transformation
def chain(*txs: Any) -> Stage:
    """Apply gradxform transforms, optax transforms and rules in order.

    Neighbouring gradxform transforms become one sequence with one state.

    >>> tx = gx.chain(gx.clip_by_global_norm(1.0), gx.sgd(0.5), optax.scale(0.5))
    >>> float(tx.update(8.0, tx.init(0.0))[0])
    -0.25
    """
    stage = join(map(as_stage, txs))
    pipelines = [part.stage for part in walk(stage, None) if isinstance(part.stage, Pipeline)]
    names = [vars(rule)["name"] for rule in find(pipelines, Rule) if rule.role == "record"]
    if len(set(names)) < len(names):
        raise ValueError(f"This chain records the norms {names}. Give each its own `name`.")
    return stage
