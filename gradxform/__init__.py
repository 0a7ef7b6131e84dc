"""JAX optimizers and regularizers that go wherever an optax transformation does."""

from gradxform.conversion import convert
from gradxform.engine.rule import Rule, Step
from gradxform.engine.updates import apply_updates
from gradxform.fused import fused_step
from gradxform.numerics.elementwise import abs_sq, safe_sqrt
from gradxform.optimizers.adadelta import adadelta, scale_by_adadelta
from gradxform.optimizers.adafactor import adafactor, scale_by_adafactor
from gradxform.optimizers.adagrad import adagrad, scale_by_adagrad
from gradxform.optimizers.adam import adam, adamw, scale_by_adam
from gradxform.optimizers.auto import auto
from gradxform.optimizers.lion import lion, scale_by_lion
from gradxform.optimizers.muon import muon, muon_matrices, scale_by_muon
from gradxform.optimizers.norms import clip_by_global_norm, global_norm, record_norm
from gradxform.optimizers.param_size import scale_by_param_size
from gradxform.optimizers.regularizers import gradient_noise, l1_penalty, weight_decay
from gradxform.optimizers.rmsprop import rmsprop, scale_by_rms
from gradxform.optimizers.scaling import scale_by_learning_rate, scale_by_path
from gradxform.optimizers.sgd import momentum, nesterov, scale_by_momentum, sgd
from gradxform.optimizers.soap import scale_by_soap, soap
from gradxform.sparse import value_and_sparse_grad
from gradxform.stopping import early_stopping
from gradxform.storage.slot import Slot
from gradxform.toolkit.description import describe
from gradxform.toolkit.flatness import sam, sharpness
from gradxform.toolkit.perturbation import perturb
from gradxform.trees.rows import Rows
from gradxform.wrappers.accumulation import accumulate
from gradxform.wrappers.averaging import average, schedule_free
from gradxform.wrappers.chain import chain
from gradxform.wrappers.evaluation import eval_params
from gradxform.wrappers.guard import skip_nonfinite
from gradxform.wrappers.metrics import metrics
from gradxform.wrappers.monitoring import monitor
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
    "auto",
    "average",
    "chain",
    "clip_by_global_norm",
    "compress",
    "convert",
    "describe",
    "early_stopping",
    "eval_params",
    "freeze",
    "fused_step",
    "global_norm",
    "gradient_noise",
    "groups",
    "l1_penalty",
    "lion",
    "metrics",
    "momentum",
    "monitor",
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
    "scale_by_param_size",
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
