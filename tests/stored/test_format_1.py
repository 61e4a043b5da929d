"""The files that release 0.1.0 wrote open whole."""

import json
from pathlib import Path

import pytest
import xarray as xr
from numpy.testing import assert_allclose

import pymc_bma as bma
from tests.stored.models import NEW, models_of

FOLDER = Path(__file__).with_name("format_1")
WEIGHTS = json.loads((FOLDER / "weights.json").read_text())


@pytest.mark.parametrize("kind", WEIGHTS)
def test_a_file_loads_whole_and_is_saved_again(kind, tmp_path):
    path = FOLDER / f"{kind}.nc"
    old, loaded = xr.load_datatree(path), bma.load(path)
    assert old.attrs["pymc_bma_format"] == 1 and type(loaded).__name__ == old.attrs["kind"]
    assert_allclose(loaded.weights.values.ravel()[:8], WEIGHTS[kind], rtol=1e-12)
    assert len(loaded.summary()) and repr(loaded)

    loaded.save(tmp_path / "again.nc")
    new = xr.load_datatree(tmp_path / "again.nc")
    for node in old.subtree:
        for name, array in node.data_vars.items():
            xr.testing.assert_equal(new[node.path][name], array)


@pytest.mark.parametrize("kind", WEIGHTS)
def test_a_file_takes_its_models_and_predicts(kind):
    loaded = bma.load(FOLDER / f"{kind}.nc", models=models_of(kind))
    (draws,) = loaded.predict(NEW, random_seed=1)["predictions"].data_vars.values()
    assert draws.shape[2:] == (2,) and draws.notnull().all()


def test_old_domains_say_how_to_change_their_prior():
    loaded = bma.load(FOLDER / "domains.nc", models=models_of("domains"))
    with pytest.raises(ValueError, match="fit_domains"):
        loaded.with_prior([1, 2])
    again = bma.fit_domains(loaded.evidences, loaded.domains, random_seed=1, progressbar=False)
    assert_allclose(again.weights, loaded.weights, atol=0.02)
