import doctest
import re

import pytest
from references import ALL_METHODS, make_factor_views, make_small_model


@pytest.mark.parametrize("method", ALL_METHODS)
def test_docstring_lists_each_parameter_and_attribute_once(method):
    model = make_small_model(method).fit(*make_factor_views())
    _, arguments, attributes, _ = re.split(r"^(?:Args|Attributes|Examples):$", model.__doc__, flags=re.M)
    assert sorted(re.findall(r"^    (\w+): \S", arguments, re.M)) == sorted(model.get_params(deep=False))
    fitted_attributes = [name for name in dir(type(model)) if re.fullmatch("[a-z].*_", name)]
    assert re.findall(r"^    (\w+): (?!None)", attributes, re.M) == fitted_attributes


@pytest.mark.parametrize("method", ALL_METHODS)
def test_docstring_example_passes(method):
    example = doctest.DocTestParser().get_doctest(make_small_model(method).__doc__, {}, method, None, 0)
    result = doctest.DocTestRunner().run(example)
    assert result.attempted and not result.failed
