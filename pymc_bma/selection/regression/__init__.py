"""Regressions from a formula, under g-priors."""
