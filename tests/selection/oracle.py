"""Slow, direct answers to compare with."""

from itertools import product

import numpy as np
import pandas as pd
from scipy.special import softmax

from pymc_bma.datasets import load_dataset


def crime():
    data = load_dataset("uscrime")
    return data.apply(lambda column: column if column.name == "So" else np.log(column))


def table(rows=40, columns=5, seed=0, correlation=0.5):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows, columns)) + correlation * rng.normal(size=(rows, 1)) + 2
    data = pd.DataFrame(x, columns=[f"x{i}" for i in range(columns)])
    return data.assign(y=1 + 0.6 * x[:, 0] - 0.4 * x[:, 1] + rng.normal(size=rows))


def all_flags(count):
    return np.array(list(product([False, True], repeat=count)))


def log_bayes_factor(x, y, g):
    """From the covariance of y under the g-prior, with no R^2 in sight."""
    y, basis = y - y.mean(), np.linalg.qr(x - x.mean(axis=0))[0]
    covariance = np.eye(len(y)) + g * basis @ basis.T
    ratio = y @ np.linalg.solve(covariance, y) / (y @ y)
    return -np.linalg.slogdet(covariance)[1] / 2 - (len(y) - 1) / 2 * np.log(ratio)


def inclusion(x, y, g, flags):
    """Under a uniform prior on the listed models."""
    return softmax([log_bayes_factor(x[:, row], y, g) for row in flags]) @ flags
