"""What the optimizers train. Scores are losses, and nothing needs a download."""

from benchmarks.race.workloads.base import Workload
from benchmarks.race.workloads.images import Convolution, Diffusion, Factorization, Photograph
from benchmarks.race.workloads.reinforcement import Control, Grid
from benchmarks.race.workloads.simulated import Burgers, Graph, Recommender
from benchmarks.race.workloads.text import Recurrent, Transformer, Words

WORKLOADS: dict[str, type[Workload]] = {
    "transformer": Transformer,
    "burgers": Burgers,
    "photograph": Photograph,
    "convolution": Convolution,
    "factorization": Factorization,
    "recommender": Recommender,
    "diffusion": Diffusion,
    "control": Control,
    "graph": Graph,
    "recurrent": Recurrent,
    "words": Words,
    "grid": Grid,
}
