"""Gaussian models with group terms or ANOVA priors: all but a few variances integrate exactly."""
