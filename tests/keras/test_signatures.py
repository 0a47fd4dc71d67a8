"""Notebooks, mocks and pipeline frameworks read the signatures of what they are given."""

import importlib
import inspect

import pytest


@pytest.mark.parametrize("module", ["ckptstore", "ckptstore.keras"])
def test_every_public_signature_can_be_read(module):
    package = importlib.import_module(module)
    public = [getattr(package, name) for name in package.__all__]
    methods = [
        getattr(kind, name)
        for kind in filter(inspect.isclass, public)
        for name in vars(kind)
        if name == "__init__" or not name.startswith("_")
    ]
    functions = [f for f in public + methods if inspect.isfunction(f) or inspect.ismethod(f)]
    assert functions and all(map(inspect.signature, functions))
