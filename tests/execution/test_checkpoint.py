"""A fit that is killed goes on from its checkpoint, to the numbers of an unbroken run."""

import multiprocessing
import os
import signal
import sys

import numpy as np
import pytest

import pymc_bma as bma
from pymc_bma.execution import checkpoint
from tests.execution.codes import assert_same, calls, double, fit, logging, model_of
from tests.lines import polynomial


@pytest.fixture(autouse=True)
def log_every_batch(monkeypatch):
    monkeypatch.setattr(checkpoint, "LEAST_SECONDS", 0)
    monkeypatch.setattr(checkpoint, "SECONDS_PER_BYTE", 0)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    """A fit of two models, and its number of calls."""
    folder = tmp_path_factory.mktemp("calls")
    result = fit(dict.fromkeys("ab", model_of(logging(folder))), cores=1)
    return result, sum(calls(folder).values())


def killed_after(limit, folder):
    count = [0]

    def code(a):
        count[0] += 1
        if count[0] > limit:
            os.kill(os.getpid(), signal.SIGKILL)
        return 2 * a

    models, options = dict.fromkeys("ab", model_of(code)), {"cores": 1, "checkpoint": folder}
    process = multiprocessing.get_context("fork").Process(target=fit, args=[models], kwargs=options)
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL


@pytest.mark.skipif(sys.platform != "linux", reason="The victim is forked.")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_killed_fit_is_resumed(unbroken, tmp_path):
    (expected, total), folder = unbroken, tmp_path / "checkpoint"
    killed_after(0.85 * total, folder)
    (log,) = folder.glob("*/evaluations.log")
    assert len(list(folder.glob("*/estimate.npz"))) == 1
    log.write_bytes(log.read_bytes()[:-10])

    def resumed(where):
        models = dict.fromkeys("ab", model_of(logging(tmp_path)))
        assert_same(fit(models, cores=1, checkpoint=where, random_seed=None), expected)
        return sum(calls(tmp_path).values())

    rest, checks_alone = resumed(folder), resumed(folder)
    assert checks_alone < rest < checks_alone + 0.35 * total
    assert checks_alone < 0.4 * total
    for file in folder.rglob("*.npz"):
        assert dict(np.load(file, allow_pickle=False))


@pytest.mark.parametrize(
    "code, y, options",
    [
        (lambda a: 2.001 * a, (0.3, 0.1), {}),
        (double, (0.3, 0.1001), {}),
        (double, (0.3, 0.1), {"random_seed": 2}),
        (double, (0.3, 0.1), {"draws": 60}),
    ],
    ids=["code", "data", "seed", "draws"],
)
def test_a_change_is_noticed_and_the_old_work_kept(code, y, options, tmp_path):
    first, changed = {"a": model_of(double)}, {"a": model_of(code, y)}
    before = fit(first, cores=1, checkpoint=tmp_path)
    with pytest.warns(UserWarning, match="starts afresh"):
        after = fit(changed, cores=1, checkpoint=tmp_path, **options)
    assert_same(after, fit(changed, cores=1, **options))
    assert_same(fit(first, cores=1, checkpoint=tmp_path), before)
    assert len(list(tmp_path.glob("*/estimate.npz"))) == 2


@pytest.mark.parametrize("name", ["estimate.npz", "probe.npz", "seed.npz"])
@pytest.mark.filterwarnings("ignore:The checkpoint")
def test_a_damaged_file_does_no_harm(name, tmp_path):
    models = {"a/../b": polynomial(np.arange(3.0), np.ones(3), 1)}
    expected = fit(models, cores=1, checkpoint=tmp_path)
    (file,) = tmp_path.rglob(name)
    file.write_bytes(file.read_bytes()[:100])
    assert_same(fit(models, cores=1, checkpoint=tmp_path), expected)


def test_a_file_in_place_of_the_folder(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(NotADirectoryError, match="folder"):
        fit({"a": model_of(double)}, checkpoint=tmp_path / "file")


def test_domains_resume_without_a_seed(tmp_path):
    x, y = np.arange(4.0), np.array([0.1, 0.9, 2.2, 2.8])
    models = {"all": polynomial(x, y, 1, range(4)), "part": polynomial(x[2:], y[2:], 0, [2, 3])}
    options = {"checkpoint": tmp_path, "cores": 1, "progressbar": False}
    first, second = (bma.fit_domains(models, {"part": [2, 3]}, **options) for _ in range(2))
    assert first.summary().equals(second.summary())
