"""Set-up for the examples in docstrings, which pytest collects from the package."""

import matplotlib.pyplot as plt
import pytest


@pytest.fixture(autouse=True)
def isolate_doctest(request):
    """An example may write files and draw figures."""
    if isinstance(request.node, pytest.DoctestItem):
        request.getfixturevalue("monkeypatch").chdir(request.getfixturevalue("tmp_path"))
    yield
    plt.close("all")
