"""Priors and searches over any set of yes-or-no choices."""
