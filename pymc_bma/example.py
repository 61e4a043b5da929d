"""The main job on real data: `python -m pymc_bma.example [folder]`.

What drove crime rates in 47 US states in 1960? Four regressions compete.
"""

import sys
from collections.abc import Sequence
from pathlib import Path

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm

import pymc_bma as bma

CORE = ["M", "Ed", "Po1", "Ineq"]
CANDIDATES = {
    "core": CORE,
    "deterrence": [*CORE, "Prob"],
    "unemployment": [*CORE, "U2"],
    "both": [*CORE, "Prob", "U2"],
}


def regression(table: pd.DataFrame, predictors: Sequence[str]) -> pm.Model:
    with pm.Model(coords={"state": table.index, "predictor": predictors}) as model:
        x = pm.Data("x", table[predictors], dims=("state", "predictor"))
        intercept = pm.Normal("intercept", 0, 1)
        beta = pm.Normal("beta", 0, 0.5, dims="predictor")
        sigma = pm.HalfNormal("sigma", 1)
        pm.Normal("crime", intercept + x @ beta, sigma, observed=table["y"], dims="state")
    return model


def main(folder: Path) -> None:
    logged = np.log(bma.load_dataset("uscrime").drop(columns="So"))
    table = (logged - logged.mean()) / logged.std()
    models = {name: regression(table, predictors) for name, predictors in CANDIDATES.items()}

    result = bma.fit(models, random_seed=1)
    print(result)

    # A coefficient is zero in the models that leave its predictor out.
    averaged = result.average(["beta", "sigma"], absent={"beta": 0}, random_seed=1)
    print(az.summary(averaged, kind="stats"))

    folder.mkdir(parents=True, exist_ok=True)
    averaged.to_netcdf(folder / "crime_average.nc")
    bma.plot_probabilities(result).savefig(folder / "crime_probabilities.png")
    print(f"Wrote crime_average.nc and crime_probabilities.png in {folder}")


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "output"))
