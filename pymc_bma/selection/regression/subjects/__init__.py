"""Regressions outside the Gaussian family whose group terms all have one grouping factor.

Given the other parameters, the factor's levels, here called subjects, are independent. Each has a
few effects, which quadrature integrates out.
"""
