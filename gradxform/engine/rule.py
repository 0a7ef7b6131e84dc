"""What the author of an optimizer writes: the mathematics for one array."""

import dataclasses
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any, ClassVar, Literal, NamedTuple, Self

import jax

from gradxform.engine.settings import Settings
from gradxform.numerics import random
from gradxform.numerics.arguments import Scalar, as_float_dtype, as_key, check_annotated, scheduled
from gradxform.trees.masks import as_mask

Slots = MutableMapping[str, jax.Array]
Gradients = Callable[[], list[jax.Array]]


class Slot(Settings):
    """An array of state that a rule keeps for each parameter.

    Attributes:
        nonnegative: Marks a slot of squares. It stays real beside complex parameters, gets the
            sign bit's share of precision when compressed, and the rule sees no gradient too big
            to square.
        initial: The value before the first update: a number, or a function that takes an array of
            the slot's shape, such as `jnp.ones_like`.
        axes: The parameter's axes that the slot has, by default all. `(..., -2)` is a number for
            each row of a matrix, and `(..., -2, -2)` a square factor; `...` stands for the axes
            before the last two. The slot's shape, sharding and Flax names follow.
        dtype: A float dtype to store it in, rounded stochastically. The default is float32, or the
            parameter's if that is wider.
        compress: Whether `compress` applies to it.

    >>> gx.Slot(nonnegative=True, axes=(..., -2)).select((12, 768, 64))
    (12, 768)
    """

    nonnegative: bool = False
    initial: Scalar | Callable[[jax.Array], jax.Array] = 0.0
    axes: tuple[Any, ...] | None = None
    dtype: Any = None
    compress: bool = True

    def __post_init__(self) -> None:
        if not isinstance(self.axes, tuple | list | None):
            raise TypeError(f"A slot's `axes` must be a tuple, such as (0,), but is {self.axes!r}.")
        vars(self)["dtype"] = as_float_dtype(self.dtype)

    def select(self, per_axis: Sequence[Any]) -> tuple[Any, ...]:
        """The slot's shape from the parameter's, or likewise anything with an entry per axis."""
        if self.axes is None:
            return tuple(per_axis)
        rank = len(per_axis)
        axes = [a for axis in self.axes for a in (range(rank - 2) if axis is ... else [axis])]
        if not all(-rank <= axis < rank for axis in axes):
            raise ValueError(
                f"A slot has the axes {self.axes}, but its parameter has rank {rank}. Give the "
                "rule a `mask`, or define `slots_for`."
            )
        return tuple(per_axis[axis] for axis in axes)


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
