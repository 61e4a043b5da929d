"""Small public data sets for the examples, as published or as an R package has them.

| name | what | credit | R package |
|---|---|---|---|
| `uscrime` | crime rates in 47 US states, 1960 | Ehrlich (1973), Vandaele (1978) | MASS |
| `pima` | diabetes in 532 women | US NIDDK; Smith et al. (1988) | MASS |
| `galaxies` | 82 velocities, km/s | Postman, Huchra and Geller (1986); Roeder (1990) | MASS |
| `fls_growth` | growth of 72 countries | Fernández, Ley and Steel (2001) | BMS |
| `turtles` | survival of 244 hatchlings | Janzen, Tucker and Paukstis (2000) | bridgesampling |
| `sleep` | extra sleep of 10 patients | Cushny and Peebles (1905); Student (1908) | datasets |
| `tooth_growth` | odontoblast length in 60 guinea pigs | Crampton (1947) | datasets |
| `co2` | CO2 uptake of 12 grass plants | Potvin, Lechowicz and Tardif (1990) | datasets |
| `leukaemia` | remission of 42 patients | Freireich and others (1963); Gehan (1965) | MASS |
| `lip_cancer` | cases in 56 Scottish districts | Clayton and Kaldor (1987) | |

`leukaemia` is MASS's `gehan`, with its columns renamed and without the pairs.
`galaxies` has 26690 where the source has 26960. `fls_growth` follows Sala-i-Martin (1997), and
its first column names the country. NIDDK is the National Institute of Diabetes and Digestive and
Kidney Diseases. In `lip_cancer`, `outdoor` is the percentage of workers in agriculture, fishing and
forestry, and `neighbours` lists row numbers, from zero; both follow Breslow and Clayton (1993).
"""

from pathlib import Path

import pandas as pd


def load_dataset(name: str) -> pd.DataFrame:
    """One of the bundled tables.

    Parameters
    ----------
    name
        "co2", "fls_growth", "galaxies", "leukaemia", "lip_cancer", "pima", "sleep",
        "tooth_growth", "turtles" or "uscrime".

    Returns
    -------
    pandas.DataFrame

    Examples
    --------
    >>> import pymc_bma as bma
    >>> list(bma.load_dataset("tooth_growth"))
    ['len', 'supp', 'dose']
    """
    files = {path.stem: path for path in Path(__file__).parent.glob("*.csv")}
    if name not in files:
        raise ValueError(f"There is no data set {name!r}. Choose from {sorted(files)}.")
    return pd.read_csv(files[name])
