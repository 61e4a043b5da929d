"""Sets of models too large to list by hand."""

from pymc_bma.loading import READERS
from pymc_bma.selection.choices import ChoiceAverage, fit_choices
from pymc_bma.selection.saving import read_choices, read_subsets
from pymc_bma.selection.space.space import BetaBinomial
from pymc_bma.selection.subset_average import SubsetAverage
from pymc_bma.selection.subsets import fit_subsets

READERS.update(SubsetAverage=read_subsets, ChoiceAverage=read_choices)

__all__ = ["BetaBinomial", "ChoiceAverage", "SubsetAverage", "fit_choices", "fit_subsets"]
