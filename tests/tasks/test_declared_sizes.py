"""A small file that declares a huge size is refused before anything of that size is made."""

import copy
from functools import reduce
from operator import getitem
from pathlib import Path

import pytest
import torch
from tasks.samples import RECIPES
from torch.utils._python_dispatch import TorchDispatchMode

import gatewise
from gatewise.errors import ModelFileError
from gatewise.runtime.modelfile import ModelFile
from gatewise.tasks.transcribe.listener import Listener

STORED = Path(__file__).with_name("stored")
#: Numbers that size nothing once a model is trained.
HARMLESS = {"seed", "size", "clock", "day"}


class NothingLarge(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if (kwargs or {}).get("device") != torch.device("meta") and args and isinstance(args[0], list):
            assert all(size < 10**6 for size in args[0] if isinstance(size, int))
        return function(*args, **kwargs or {})


def whole_numbers(value, path=()):
    if isinstance(value, dict | list):
        entries = value.items() if isinstance(value, dict) else enumerate(value[:1])
        return [found for key, entry in entries for found in whole_numbers(entry, (*path, key))]
    return [path] * (type(value) is int and path[-1] not in HARMLESS)


def changed(name, path, value, tmp_path):
    stored = ModelFile.read(STORED / f"{name}-v1.safetensors")
    config = copy.deepcopy(stored.config)
    reduce(getitem, path[:-1], config)[path[-1]] = value
    ModelFile(stored.kind, config, stored.tensors).write(tmp_path / "changed")
    return tmp_path / "changed"


@pytest.mark.parametrize("name", ["classifier", *(name for name in RECIPES if name != "text")])
def test_every_declared_size_is_checked_first(name, tmp_path):
    config = ModelFile.read(STORED / f"{name}-v1.safetensors").config
    for path in whole_numbers({part: config[part] for part in ("settings", "schema")}):
        with NothingLarge(), pytest.raises(ModelFileError, match="is inconsistent"):
            gatewise.load(changed(name, path, 10**9, tmp_path))
    with NothingLarge(), pytest.raises(ModelFileError, match="larger weights than it holds"):
        gatewise.load(changed(name, ("settings", "hidden_size"), 2048, tmp_path))


@pytest.mark.parametrize(
    ("name", "path", "value"),
    [
        ("classifier", ("schema", "vectors"), {"words": ["a"], "size": 10**9}),
        ("tagger", ("schema", "tags"), list(map(str, range(2000)))),
        ("forecaster", ("schema", "lags"), list(range(2, 100_000))),
    ],
    ids=["vectors", "tags", "lags"],
)
def test_sizes_that_lists_declare(name, path, value, tmp_path):
    with NothingLarge(), pytest.raises(ModelFileError, match="is inconsistent"):
        gatewise.load(changed(name, path, value, tmp_path))


@pytest.mark.parametrize("path", [("schema", "stride"), ("schema", "layout", "rate")])
def test_a_listener_checks_its_sizes_too(path, tmp_path):
    with pytest.raises(ModelFileError, match="is inconsistent"):
        Listener.load(changed("transcriber", path, 10**9, tmp_path), 8000)
