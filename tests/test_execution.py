"""The same numbers wherever a fit runs, and no finished work lost when it stops."""

import multiprocessing
import os
import signal
import threading
import time
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor

import nbformat
import numpy as np
import pymc as pm
import pytest
import xarray as xr
from distributed import Client, LocalCluster
from nbclient import NotebookClient

import pymc_bma as bma
from pymc_bma import fitting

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


def second_job(monkeypatch, action):
    """Run `action` as the second model starts."""
    estimate, calls = fitting.estimate_evidence, []

    def wrapped(*args, **kwargs):
        calls.append(None)
        if len(calls) == 2:
            action()
        return estimate(*args, **kwargs)

    monkeypatch.setattr(fitting, "estimate_evidence", wrapped)


def test_two_cores(expected, monkeypatch):
    tasks, submit = [], ThreadPoolExecutor.submit
    monkeypatch.setattr(ThreadPoolExecutor, "submit", lambda *a: tasks.append(None) or submit(*a))
    assert_same(bma.fit(MODELS, cores=2, **OPTIONS), expected)
    assert tasks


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


def test_dask_with_a_killed_worker(expected, tmp_path):
    local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "local_directory": tmp_path}
    with (
        LocalCluster(n_workers=1, threads_per_worker=2, **local) as cluster,
        Client(cluster) as client,
    ):
        before = client.run(os.getpid)
        executor = Fragile(client.get_executor(), tmp_path / "killed")
        assert_same(bma.fit(MODELS, executor=executor, **OPTIONS), expected)
        assert set(client.run(os.getpid).values()).isdisjoint(before.values())


def test_a_failure_names_its_model_and_carries_the_rest(expected, monkeypatch):
    second_job(monkeypatch, lambda: 1 / 0)
    with pytest.raises(bma.EvidenceError, match="'three' failed with ZeroDivision") as caught:
        bma.fit(MODELS, **OPTIONS)
    assert list(caught.value.fits) == ["two"]
    assert_same(bma.fit(MODELS | caught.value.fits, **OPTIONS), expected)


def test_a_failure_on_an_executor_names_its_model(monkeypatch):
    estimate = fitting.estimate_evidence
    monkeypatch.setattr(
        fitting,
        "estimate_evidence",
        lambda t, *a, **k: estimate(t, *a, **k) if t.dim == 2 else 1 / 0,
    )
    with ThreadPoolExecutor(1) as pool, pytest.raises(bma.EvidenceError, match="'three'") as caught:
        bma.fit(MODELS, executor=pool, **OPTIONS)
    assert list(caught.value.fits) == ["two"]


def test_ctrl_c_stops_promptly_and_carries_the_finished_fits(expected, monkeypatch):
    pressed, threads = [], set(threading.enumerate())

    def press():
        pressed.append(time.monotonic())
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    timer = threading.Timer(1, press)
    second_job(monkeypatch, timer.start)
    models = {"two": expected.evidences["two"], "quick": logistic(1), "slow": MODELS["three"]}
    # So fine a tolerance keeps the last model busy for minutes.
    job = fitting._job
    slow = fitting.options.Settings(100, 4, 1e-4, 2, None, False)
    monkeypatch.setattr(
        fitting, "_job", lambda p, g, s, rng: job(p, g, slow if p.target.dim == 3 else s, rng)
    )
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt) as caught:
            bma.fit(models, cores=2, **OPTIONS)
    finally:
        timer.cancel()
        signal.signal(signal.SIGINT, handler)
    assert time.monotonic() - pressed[0] < 3
    assert list(caught.value.fits) == ["two", "quick"]
    assert set(threading.enumerate()) <= threads | {timer}


def test_progress_in_a_terminal(monkeypatch, capsys):
    for name, value in {"TTY_COMPATIBLE": "1", "TERM": "xterm", "COLUMNS": "100"}.items():
        monkeypatch.setenv(name, value)
    models = {"[/bold] name": logistic(1)}
    bma.fit(models, **OPTIONS)
    assert capsys.readouterr() == ("", "")
    bma.fit(models, **OPTIONS | {"progressbar": True})
    out, err = capsys.readouterr()
    assert not out and "[/bold] name" in err and "1/1" in err and "\x1b[" in err


NOTEBOOK = """
import pymc as pm, pymc_bma as bma
with pm.Model() as model:
    pm.Normal("y", pm.Normal("a"), observed=[1.0])
bma.fit({"<b>name</b>": model});
"""


def test_progress_in_a_notebook():
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(NOTEBOOK)])
    NotebookClient(notebook).execute()
    outputs = notebook.cells[0].outputs
    html = "".join(output.get("data", {}).get("text/html", "") for output in outputs)
    assert "1/1" in html and "&lt;b&gt;name" in html
    assert not [output for output in outputs if output.output_type == "stream"]
