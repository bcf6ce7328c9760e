"""Each public class and function says what it is, names its arguments and gives an example."""

import inspect
import re

import pytest

import gatewise
from gatewise import nn, ops
from gatewise.report.page import Page

PUBLIC = [
    *(getattr(gatewise, name) for name in dir(gatewise)),
    *(getattr(module, name) for module in (nn, ops) for name in module.__all__),
    Page,
]
# Pickles call this one; users do not.
PUBLIC = [own for own in PUBLIC if callable(own) and own is not nn.accelerated_subclass_instance]


@pytest.mark.parametrize("public", PUBLIC, ids=lambda public: public.__name__)
def test_the_docstring_has_a_summary_the_arguments_and_an_example(public):
    text, _, example = inspect.cleandoc(public.__doc__).partition("\nExample:\n    ")
    assert text.partition("\n\n")[0].rstrip().endswith(".")
    assert public.__name__ in example or public in (Page, nn.Directions, gatewise.Model)
    # Users build neither errors nor a `Model` themselves.
    arguments = {} if public in (gatewise.CellError, gatewise.Model) else inspect.signature(public).parameters
    named = [name for name, own in arguments.items() if own.kind not in (own.VAR_POSITIONAL, own.VAR_KEYWORD)]
    assert [name for name in named if not re.search(rf"\b{name}\b", text)] == []
