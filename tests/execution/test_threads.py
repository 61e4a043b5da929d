"""The same numbers wherever a fit runs, and no finished work lost when it stops."""

import multiprocessing
import os
import signal
import threading
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial

import nbformat
import numpy as np
import pymc as pm
import pytest
import xarray as xr
from distributed import Client, LocalCluster
from nbclient import NotebookClient

import pymc_bma as bma
from pymc_bma import fitting
from pymc_bma.execution import progress, remote

OPTIONS = {"random_seed": 1, "progressbar": False, "tolerance": 0.05, "draws": 100}
_rng = np.random.default_rng(0)
X = _rng.normal(size=(5000, 3))
Y = _rng.random(5000) < 1 / (1 + np.exp(-X[:, 0]))


def logistic(columns):
    with pm.Model() as model:
        beta = pm.Normal("beta", shape=columns)
        pm.Bernoulli("y", logit_p=X[:, :columns] @ beta, observed=Y)
    return model


MODELS = {"two": logistic(2), "three": logistic(3)}


@pytest.fixture(scope="module")
def expected():
    return bma.fit(MODELS, cores=1, **OPTIONS)


def assert_same(result, expected):
    assert result.summary().equals(expected.summary())
    for name in MODELS:
        xr.testing.assert_identical(result.evidences[name].stored, expected.evidences[name].stored)


def with_estimator(monkeypatch, wrapped):
    """Have `wrapped(estimator, target, ...)` run in the engine's place."""
    job = fitting.job_for

    def changed(*args):
        made = job(*args)
        return replace(made, estimator=partial(wrapped, made.estimator))

    monkeypatch.setattr(fitting, "job_for", changed)


def failing_on_three(estimator, target, *args):
    return estimator(target, *args) if target.dim == 2 else 1 / 0


def test_two_cores(expected, monkeypatch):
    # Worker processes, which start after some time, would take the threads' place.
    monkeypatch.setattr(remote, "PATIENCE", {True: np.inf, False: np.inf})
    tasks, submit = [], ThreadPoolExecutor.submit
    monkeypatch.setattr(ThreadPoolExecutor, "submit", lambda *a: tasks.append(None) or submit(*a))
    assert_same(bma.fit(MODELS, cores=2, **OPTIONS), expected)
    assert tasks


@pytest.mark.slow
def test_a_process_pool(expected):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert_same(bma.fit(MODELS, executor=pool, **OPTIONS), expected)


class Fragile(Executor):
    """The first worker to take a task dies in it."""

    def __init__(self, executor, marker):
        self.executor, self.marker = executor, marker

    def submit(self, function, *args):
        def task(marker, *args):
            if not marker.exists():
                marker.touch()
                os.kill(os.getpid(), signal.SIGKILL)
            return function(*args)

        return self.executor.submit(task, self.marker, *args)


@pytest.mark.slow
def test_dask_with_a_killed_worker(expected, tmp_path):
    local = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": tmp_path}
    with (
        LocalCluster(n_workers=1, threads_per_worker=2, **local) as cluster,
        Client(cluster) as client,
    ):
        before = client.run(os.getpid)
        executor = Fragile(client.get_executor(), tmp_path / "killed")
        assert_same(bma.fit(MODELS, executor=executor, **OPTIONS), expected)
        assert set(client.run(os.getpid).values()).isdisjoint(before.values())


def test_a_failure_names_its_model_and_carries_the_rest(expected, monkeypatch):
    with_estimator(monkeypatch, failing_on_three)
    with pytest.raises(bma.EvidenceError, match="'three' failed with ZeroDivision") as caught:
        bma.fit(MODELS, cores=1, **OPTIONS)
    assert list(caught.value.fits) == ["two"]
    monkeypatch.undo()
    assert_same(bma.fit(MODELS | caught.value.fits, **OPTIONS), expected)


def test_a_failure_on_an_executor_names_its_model(monkeypatch):
    with_estimator(monkeypatch, failing_on_three)
    with ThreadPoolExecutor(1) as pool, pytest.raises(bma.EvidenceError, match="'three'") as caught:
        bma.fit(MODELS, executor=pool, **OPTIONS)
    assert list(caught.value.fits) == ["two"]


@pytest.mark.parametrize("on_executor", [False, True])
def test_ctrl_c_stops_the_work_and_carries_the_finished_fits(expected, monkeypatch, on_executor):
    def endless(estimator, target, draws, tolerance, rng, context, guide):
        os.kill(os.getpid(), signal.SIGINT)
        while True:
            context.stop_if_cancelled()

    with_estimator(monkeypatch, endless)
    models, threads = MODELS | {"two": expected.evidences["two"]}, set(threading.enumerate())
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        # Leaving the pool waits for its task, which ends only if it is told to.
        with ThreadPoolExecutor(1) as pool, pytest.raises(KeyboardInterrupt) as caught:
            # A pool that is interrupted while it starts a thread never joins it, so start it now.
            pool.submit(int).result()
            bma.fit(models, executor=pool if on_executor else None, cores=2, **OPTIONS)
    finally:
        signal.signal(signal.SIGINT, handler)
    assert list(caught.value.fits) == ["two"]
    assert set(threading.enumerate()) <= threads


def test_progress_in_a_terminal(monkeypatch, capsys):
    for name, value in {"TTY_COMPATIBLE": "1", "TERM": "xterm", "COLUMNS": "100"}.items():
        monkeypatch.setenv(name, value)
    models = {"[/bold] name": logistic(1)}
    bma.fit(models, **OPTIONS)
    assert capsys.readouterr() == ("", "")
    bma.fit(models, **OPTIONS | {"progressbar": True})
    out, err = capsys.readouterr()
    assert not out and "Done" in err and "1/1" in err and "\x1b[" in err
    # A quick fit can end before its name is drawn. An interrupted bar always shows the last one.
    with suppress(KeyboardInterrupt), progress(1, shown=True) as report:
        report("[/bold] name", 0)
        raise KeyboardInterrupt
    assert "[/bold] name" in capsys.readouterr().err


NOTEBOOK = """
import pymc as pm, pymc_bma as bma
with pm.Model() as model:
    pm.Normal("y", pm.Normal("a"), observed=[1.0])
bma.fit([model])

from contextlib import suppress
from pymc_bma.execution import progress
with suppress(KeyboardInterrupt), progress(2, shown=True) as report:
    report("<b>name</b>", 0)
    raise KeyboardInterrupt
"""


@pytest.mark.slow
def test_progress_in_a_notebook():
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(NOTEBOOK)])
    NotebookClient(notebook).execute()
    outputs = notebook.cells[0].outputs
    html = "".join(output.get("data", {}).get("text/html", "") for output in outputs)
    assert "1/1" in html and "&lt;b&gt;name" in html
    assert not [output for output in outputs if output.output_type == "stream"]
