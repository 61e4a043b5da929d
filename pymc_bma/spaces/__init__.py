"""Sets of models too large to list by hand."""

from pymc_bma.loading import READERS
from pymc_bma.spaces.choices import ChoiceAverage, fit_choices
from pymc_bma.spaces.saving import read_choices, read_subsets
from pymc_bma.spaces.space import BetaBinomial
from pymc_bma.spaces.subset_average import SubsetAverage
from pymc_bma.spaces.subsets import fit_subsets

READERS.update(SubsetAverage=read_subsets, ChoiceAverage=read_choices)

__all__ = ["BetaBinomial", "ChoiceAverage", "SubsetAverage", "fit_choices", "fit_subsets"]
