"""Bayesian model averaging for PyMC."""
