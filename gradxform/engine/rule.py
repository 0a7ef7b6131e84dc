"""What the author of an optimizer writes: the mathematics for one array."""

import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any, ClassVar, Literal, NamedTuple, Self, get_args

import jax

from gradxform.matrices.choice import layer_axes
from gradxform.numerics import random
from gradxform.numerics.arguments import as_key, check_annotated, scheduled
from gradxform.numerics.norms import ScaledNorm, scaled_norm
from gradxform.numerics.windows import Window
from gradxform.storage.policy import Storage
from gradxform.storage.slot import Slot
from gradxform.trees.masks import as_mask
from gradxform.trees.paths import FlatTree, Leaves
from gradxform.trees.settings import Settings

Slots = MutableMapping[str, jax.Array]

# What a rule or a stage does to a leaf's gradient.
Role = Literal[
    "filter",  # changes it without slots, as a clip does. The result is still a gradient
    "direction",  # transforms it with the help of slots, as momentum does
    "normalizer",  # makes a direction that does not depend on the gradient's scale, as Adam does
    "penalty",  # adds a term that depends on the parameter, as weight decay does
    "scale",  # multiplies it by a positive factor, which may make it a step uphill
    "leaf_rate",  # is a scale that is meant to set the size of this leaf's step
    "learning_rate",  # multiplies it by a negative factor, which makes it a step downhill
    "negation",  # changes only its sign, as for gradient ascent
    "record",  # leaves it as it is, and reports its size
    "weights",  # follows the parameters after the step, as an average does
    "undeclared",  # is a user's rule that has no `role`
    "unknown",  # is an optax transformation that may do any of these
]
Reach = Literal["element", "row", "matrix", "leaf", "tree"]
Measured = Literal["grad", "param"]


@dataclasses.dataclass(frozen=True, eq=False)
class Leaf:
    """What is known about one parameter before any step. `Rule.specialize` gets it."""

    path: str
    shape: tuple[int, ...]
    dtype: Any
    tree: FlatTree = dataclasses.field(repr=False)
    first_step: int = 0  # under `freeze(until=...)`, the number of real steps that it sits out
    first_call: int = 0  # the same wait in calls of this stage, of which `accumulate` has more

    @property
    def layers(self) -> tuple[int, ...]:
        """The axes that stack separate layers, such as scanned layers or experts."""
        return self.tree.cached(layer_axes).get(self.path, ())

    def placed(self, storage: Storage) -> Storage:
        """A storage policy as it applies to this leaf."""
        return storage.replace(first_split=1) if storage.axis and 0 in self.layers else storage


class Gradients:
    """The gradients that reach a rule, as `Rule.prepare` sees them."""

    def __init__(self, leaves: Callable[[], Leaves], scaled_norm: Callable[[], ScaledNorm]) -> None:
        self._leaves, self.scaled_norm = leaves, scaled_norm

    def __call__(self) -> list[jax.Array]:
        """The arrays, which may be in half precision."""
        return list(self._leaves().values())

    def norm(self) -> jax.Array:
        """Their joint Euclidean norm. `fused_step` can find it without holding the arrays."""
        norm, scale = self.scaled_norm()
        return norm / scale


class Step(NamedTuple):
    """What a rule knows about the update in progress.

    `count` is the number of earlier updates, and `shared` is what `Rule.prepare` returned. `rms`
    is the root mean square that the rule asks for with `rms_of`.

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
    window: Window | None = None
    rms: Any = None

    def normal(self, like: jax.Array) -> jax.Array:
        """This leaf's standard normal sample for this step. The rule needs a `key` field."""
        if self.seed is None:
            raise TypeError("A rule that draws noise needs a field named `key`.")
        return random.normal(self.seed, like, self.window)

    def part_of(self, x: jax.Array) -> jax.Array:
        """Of an array that runs along the leaf's first axis, the part that `update` works on."""
        return x if self.window is None else self.window.take(x)


class Rule(Settings):
    """The mathematics of a transform for one array. `gx.chain(rule)` lifts it to any pytree.

    Annotated fields are its settings. Every rule also takes `mask=`, and leaves the gradients of
    the other leaves unchanged. A subclass can set these class attributes:

    - `reach`: what `update` reads to compute one element. It is "element", "row" (its index on the
      first axis), "matrix", "leaf", or "tree" if it reads `grads()`. `grads.norm()` and `step.rms`
      do not count. `Rows` and `fused_step` pass part of a leaf if the reach allows it.
    - `needs_params`: whether an update without `params` is an error.
    - `rms_of`: "grad" or "param", the array that `step.rms` measures. If the rule has a true field
      `per_layer`, each layer of a stack has its own.
    - `stacked`: whether to run on all matrices of one shape together. Every array then has the
      shape (matrices, rows, columns), and `param` is `None` without `needs_params`.
    - `monotone`: whether `update`, given upper bounds on the magnitudes of the gradient and the
      slots, gives upper bounds on the new slots, or on its result if it has none. 8-bit slots then
      need only one pass.
    - `role`: what the rule does to a gradient, such as "direction" or "scale". The `prepare` of a
      "learning_rate" returns the rate, and that of a "record" the scalar that `metrics` shows
      under the rule's `name` field.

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

    reach: ClassVar[Reach | None] = None
    needs_params: ClassVar[bool] = False
    rms_of: ClassVar[Measured | None] = None
    stacked: ClassVar[bool] = False
    monotone: ClassVar[bool] = False
    role: ClassVar[Role | None] = None

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            check_annotated(field.name, getattr(self, field.name), field.type)
        for name, choices in ("reach", Reach), ("role", Role), ("rms_of", Measured):
            if (value := getattr(self, name)) not in (None, *get_args(choices)):
                raise ValueError(f"`{name}` must be one of {get_args(choices)}, but is {value!r}.")
        if self.stacked and self.rms_of:
            raise ValueError("A stacked rule has no `step.rms`. Measure its matrices in `update`.")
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
        and `grads.norm()` is their norm.
        """
        return None

    def for_leaf(self, path: str) -> Self:
        """The rule to run on one leaf, for a rule whose settings depend on the path."""
        return self

    def specialize(self, leaf: Leaf) -> Self:
        """The rule to run on a leaf of this shape, dtype and layers, made with `self.replace`."""
        return self.for_leaf(leaf.path)

    def on_rows(self) -> "Rule":
        """The rule to run instead where the gradient is `Rows`. It may use some of these slots."""
        return self

    def update(self, grad: jax.Array, slots: Slots, param: Any, step: Step) -> jax.Array:
        """Assign the new `slots` and return the transformed `grad`.

        All arrays have at least float32's precision. `param` is `None` if the caller gave no
        `params`; set `needs_params` to make that an error.
        """
        raise NotImplementedError(f"{type(self).__name__} must define `update`.")

    def _rate(self, count: jax.Array) -> Any:
        """A learning rate's value after `count` updates. It depends on no gradient."""
        return self._at(count).prepare(count, Gradients(dict, lambda: scaled_norm([])))

    def _at(self, count: Any) -> Self:
        """The rule with each schedule replaced by its value after `count` updates."""
        fields = dataclasses.fields(self)
        return self.replace(
            **{f.name: scheduled(f.name, getattr(self, f.name), f.type, count) for f in fields}
        )
