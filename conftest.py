"""Set-up for the tests, and for the examples that pytest collects from the docstrings."""

import matplotlib.pyplot as plt
import pytest


@pytest.fixture(autouse=True)
def isolate(request):
    """Anything may draw figures, and an example may write files."""
    if isinstance(request.node, pytest.DoctestItem):
        request.getfixturevalue("monkeypatch").chdir(request.getfixturevalue("tmp_path"))
    yield
    plt.close("all")
