import pytensor
import pytest


@pytest.fixture
def python_linker():
    """PyMC's own answers, without the seconds that compiling each graph takes."""
    with pytensor.config.change_flags(mode="FAST_COMPILE", cxx=""):
        yield
