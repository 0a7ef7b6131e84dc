"""Train, validate and combine models on data that fits in memory.

`fit` trains one model. The other functions take a *learner*, any traceable function
`learn(key, data) -> model`, which may call `fit` or solve in closed form. Data is a pytree of
arrays or data frames whose first axis runs over the examples.
"""

from gradxform.study.combining import Bagging, Boosting, Ensemble
from gradxform.study.decomposition import BiasVariance, bias_variance
from gradxform.study.ensembles import bagging, boosting
from gradxform.study.resampling import bootstrap
from gradxform.study.search import Search, cross_validate
from gradxform.study.training import Fit, History, fit

__all__ = [
    "Bagging",
    "BiasVariance",
    "Boosting",
    "Ensemble",
    "Fit",
    "History",
    "Search",
    "bagging",
    "bias_variance",
    "boosting",
    "bootstrap",
    "cross_validate",
    "fit",
]
