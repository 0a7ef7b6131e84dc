"""What the author of an optimizer writes: the mathematics for one array."""

import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any, ClassVar, Literal, NamedTuple, Self

import jax

from gradxform.numerics import random
from gradxform.numerics.arguments import as_key, check_annotated, scheduled
from gradxform.storage.slot import Slot
from gradxform.trees.masks import as_mask
from gradxform.trees.settings import Settings

Slots = MutableMapping[str, jax.Array]
Gradients = Callable[[], list[jax.Array]]


class Step(NamedTuple):
    """What a rule knows about the update in progress.

    `count` is the number of earlier updates, and `shared` is what `Rule.prepare` returned.

    >>> class Jitter(gx.Rule):
    ...     key: int
    ...     def update(self, grad, slots, param, step):
    ...         return grad + step.normal(grad) / (1 + step.count)
    >>> tx, grad = gx.chain(Jitter(key=0)), jnp.zeros(10_000)
    >>> round(float(tx.update(grad, tx.init(grad))[0].std()), 1)
    1.0
    """

    count: jax.Array  # type: ignore[assignment]
    shared: Any
    seed: random.Seed | None

    def normal(self, like: jax.Array) -> jax.Array:
        """This leaf's standard normal sample for this step. The rule needs a `key` field."""
        if self.seed is None:
            raise TypeError("A rule that draws noise needs a field named `key`.")
        return random.normal(self.seed, like)


class Rule(Settings):
    """The mathematics of a transform for one array. `gx.chain(rule)` lifts it to any pytree.

    Annotated fields are its settings. Every rule also takes `mask=`; other leaves pass it by.

    >>> class Smooth(gx.Rule):
    ...     decay: float
    ...     slots = {"mean": gx.Slot()}
    ...     def update(self, grad, slots, param, step):
    ...         slots["mean"] = self.decay * slots["mean"] + (1 - self.decay) * grad
    ...         return slots["mean"]
    >>> tx = gx.chain(Smooth(decay=0.75), gx.sgd(1.0))
    >>> tx.update({"w": 4.0}, tx.init({"w": 0.0}))[0]
    {'w': Array(-1., dtype=float32)}
    """

    mask: Any = dataclasses.field(default=None, kw_only=True, repr=False)

    needs_params: ClassVar[bool] = False
    # Run on matrices of one shape together: every array has the shape (matrices, rows, columns).
    stacked: ClassVar[bool] = False
    # Given upper bounds on the magnitudes of the gradient and the slots, `update` gives upper
    # bounds on the new slots, or on its result if it has none. 8-bit slots then need one pass.
    monotone: ClassVar[bool] = False
    # A learning rate's `prepare` returns the rate, and a record's the scalar to show in `metrics`.
    role: ClassVar[Literal["learning_rate", "scale", "penalty", "record"] | None] = None

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            check_annotated(field.name, getattr(self, field.name), field.type)
        vars(self)["mask"] = as_mask(self.mask)
        if "key" in vars(self):
            vars(self)["key"] = jax.random.key_data(as_key(vars(self)["key"]))

    @property
    def slots(self) -> Mapping[str, Slot]:
        """The state to keep for each parameter, by name."""
        return {}

    def slots_for(self, shape: tuple[int, ...]) -> Mapping[str, Slot]:
        """Those of `slots` that a parameter of this shape has, if they depend on its shape."""
        return self.slots

    def prepare(self, count: jax.Array, grads: Gradients) -> Any:
        """Compute scalars once for the whole tree; `update` finds them in `step.shared`.

        `count` is the number of earlier updates. `grads()` lists the arrays that reach this rule,
        which may be in half precision.
        """
        return None

    def for_leaf(self, path: str) -> Self:
        """The rule to run on one leaf, for a rule whose settings differ between leaves."""
        return self

    def update(self, grad: jax.Array, slots: Slots, param: Any, step: Step) -> jax.Array:
        """Assign the new `slots` and return the transformed `grad`.

        All arrays have at least float32's precision. `param` is `None` if the caller gave no
        `params`; set `needs_params` to make that an error.
        """
        raise NotImplementedError(f"{type(self).__name__} must define `update`.")

    def _at(self, count: jax.Array) -> Self:
        """The rule with each schedule replaced by its value after `count` updates."""
        fields = dataclasses.fields(self)
        return self.replace(
            **{f.name: scheduled(f.name, getattr(self, f.name), f.type, count) for f in fields}
        )
