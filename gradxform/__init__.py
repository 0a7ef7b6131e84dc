"""JAX optimizers and regularizers that go wherever an optax transformation does."""

from gradxform.conversion import convert
from gradxform.directions import (
    scale_by_adadelta,
    scale_by_adafactor,
    scale_by_adagrad,
    scale_by_adam,
    scale_by_lion,
    scale_by_momentum,
    scale_by_rms,
)
from gradxform.engine.rule import Rule, Slot, Step
from gradxform.evaluation import eval_params
from gradxform.flatness import sam, sharpness
from gradxform.matrix_optimizers import muon, muon_matrices, scale_by_muon, scale_by_soap, soap
from gradxform.numerics.elementwise import abs_sq, safe_sqrt
from gradxform.optimizers import (
    adadelta,
    adafactor,
    adagrad,
    adam,
    adamw,
    lion,
    momentum,
    nesterov,
    rmsprop,
    sgd,
)
from gradxform.perturbation import perturb
from gradxform.reporting import metrics
from gradxform.sparse import value_and_sparse_grad
from gradxform.stopping import early_stopping
from gradxform.transforms import (
    chain,
    clip_by_global_norm,
    gradient_noise,
    l1_penalty,
    record_norm,
    scale_by_learning_rate,
    scale_by_path,
    weight_decay,
)
from gradxform.trees.norm import global_norm
from gradxform.trees.rows import Rows
from gradxform.updates import apply_updates
from gradxform.wrappers.accumulation import accumulate
from gradxform.wrappers.averaging import average, schedule_free
from gradxform.wrappers.guard import skip_nonfinite
from gradxform.wrappers.selection import freeze, groups
from gradxform.wrappers.storage import compress, offload, shard_state

__all__ = [
    "Rows",
    "Rule",
    "Slot",
    "Step",
    "abs_sq",
    "accumulate",
    "adadelta",
    "adafactor",
    "adagrad",
    "adam",
    "adamw",
    "apply_updates",
    "average",
    "chain",
    "clip_by_global_norm",
    "compress",
    "convert",
    "early_stopping",
    "eval_params",
    "freeze",
    "global_norm",
    "gradient_noise",
    "groups",
    "l1_penalty",
    "lion",
    "metrics",
    "momentum",
    "muon",
    "muon_matrices",
    "nesterov",
    "offload",
    "perturb",
    "record_norm",
    "rmsprop",
    "safe_sqrt",
    "sam",
    "scale_by_adadelta",
    "scale_by_adafactor",
    "scale_by_adagrad",
    "scale_by_adam",
    "scale_by_learning_rate",
    "scale_by_lion",
    "scale_by_momentum",
    "scale_by_muon",
    "scale_by_path",
    "scale_by_rms",
    "scale_by_soap",
    "schedule_free",
    "sgd",
    "shard_state",
    "sharpness",
    "skip_nonfinite",
    "soap",
    "value_and_sparse_grad",
    "weight_decay",
]
