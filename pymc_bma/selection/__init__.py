"""Sets of models too large to list by hand."""

from pymc_bma.selection.choices import ChoiceAverage, fit_choices
from pymc_bma.selection.space.space import BetaBinomial
from pymc_bma.selection.subset_average import SubsetAverage
from pymc_bma.selection.subsets import fit_subsets

__all__ = ["BetaBinomial", "ChoiceAverage", "SubsetAverage", "fit_choices", "fit_subsets"]
