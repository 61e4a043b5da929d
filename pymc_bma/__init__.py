"""Bayesian model averaging for PyMC."""

from pymc_bma.comparison import (
    bayes_factors,
    family_summary,
    inclusion_summary,
    model_prior_sensitivity,
)
from pymc_bma.datasets import load_dataset
from pymc_bma.errors import EvidenceError
from pymc_bma.evidence import Evidence
from pymc_bma.loading import load
from pymc_bma.plots import (
    plot_bayes_factors,
    plot_coefficient,
    plot_predictions,
    plot_probabilities,
    plot_sensitivity,
    plot_tempering,
)
from pymc_bma.quantities import AveragedQuantity, average_quantity
from pymc_bma.result import ModelAverage
from pymc_bma.weights.probabilities import model_probabilities, probabilities_from_bayes_factors

__all__ = [
    "AveragedQuantity",
    "Evidence",
    "EvidenceError",
    "ModelAverage",
    "average_quantity",
    "bayes_factors",
    "family_summary",
    "inclusion_summary",
    "load",
    "load_dataset",
    "model_prior_sensitivity",
    "model_probabilities",
    "plot_bayes_factors",
    "plot_coefficient",
    "plot_predictions",
    "plot_probabilities",
    "plot_sensitivity",
    "plot_tempering",
    "probabilities_from_bayes_factors",
]
