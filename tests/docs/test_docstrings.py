import inspect

import pytest
from numpydoc.docscrape import FunctionDoc

import pymc_bma as bma

FUNCTIONS = [name for name in bma.__all__ if inspect.isfunction(getattr(bma, name))]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_documents_its_parameters_and_result_with_an_example(name):
    function = getattr(bma, name)
    sections = FunctionDoc(function)
    listed = [one.strip("* ") for entry in sections["Parameters"] for one in entry.name.split(",")]
    assert sorted(listed) == sorted(inspect.signature(function).parameters)
    assert sections["Returns"]
    assert ">>>" in (example := "".join(sections["Examples"])) and "+SKIP" not in example
