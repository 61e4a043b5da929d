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
from pymc_bma.fitting import add_models, fit, sample_evidence
from pymc_bma.loading import load
from pymc_bma.plots import (
    plot_bayes_factors,
    plot_coefficient,
    plot_inclusion,
    plot_predictions,
    plot_probabilities,
    plot_sensitivity,
    plot_tempering,
    plot_top_models,
)
from pymc_bma.quantities import AveragedQuantity, average_quantity
from pymc_bma.result import ModelAverage
from pymc_bma.sensitivity import prior_width_sensitivity
from pymc_bma.spaces import BetaBinomial, ChoiceAverage, SubsetAverage, fit_choices, fit_subsets
from pymc_bma.weights.probabilities import model_probabilities, probabilities_from_bayes_factors

__all__ = [
    "AveragedQuantity",
    "BetaBinomial",
    "ChoiceAverage",
    "Evidence",
    "EvidenceError",
    "ModelAverage",
    "SubsetAverage",
    "add_models",
    "average_quantity",
    "bayes_factors",
    "family_summary",
    "fit",
    "fit_choices",
    "fit_subsets",
    "inclusion_summary",
    "load",
    "load_dataset",
    "model_prior_sensitivity",
    "model_probabilities",
    "plot_bayes_factors",
    "plot_coefficient",
    "plot_inclusion",
    "plot_predictions",
    "plot_probabilities",
    "plot_sensitivity",
    "plot_tempering",
    "plot_top_models",
    "prior_width_sensitivity",
    "probabilities_from_bayes_factors",
    "sample_evidence",
]
