"""What users stored with a release opens with the same outputs, and new pickles hold only public names."""

import io
import pickle
import pickletools
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import gatewise
from gatewise.moved import MOVED

STORED = Path(__file__).with_name("stored")
OUTPUTS = load_file(STORED / "outputs-v1.safetensors")
X = OUTPUTS["x"]


def layers():
    return torch.load(STORED / "layers-v1.pt", weights_only=False)


def streams():
    return pickle.loads((STORED / "streams-v1.pickle").read_bytes())


def again(value):
    return pickle.loads(pickle.dumps(value))


@pytest.mark.parametrize(
    "name", [name for name in OUTPUTS if name not in ("x", "program") and "." not in name]
)
def test_whole_layers(name):
    layer = layers()[name]
    for module in (layer, again(layer)):
        torch.testing.assert_close(module(X[0] if "Cell" in type(layer).__name__ else X)[0], OUTPUTS[name])


def test_layers_keep_their_options():
    found = layers()
    assert (found["lstm"].recurrent_dropout, found["cfc"].backbone_units, found["own"].rate) == (0.1, 5, 0.3)


def test_streams_go_on_from_their_state():
    for found in (streams(), again(streams())):
        results = {
            "chain": found["chain"].run(X.numpy(), elapsed=0.5),
            "tokens": found["tokens"].run(np.array([[0], [4], [1]])),
            "bidirectional": found["bidirectional"].run(X.numpy()),
        }
        for name, result in results.items():
            np.testing.assert_allclose(result, OUTPUTS[f"stream.{name}"], atol=1e-5)
        assert isinstance(found["model"], gatewise.Model)


def test_an_exported_program():
    program = torch.export.load(STORED / "program-v1.pt2")
    torch.testing.assert_close(program.module()(X, torch.tensor([6, 3])), OUTPUTS["program"])


def test_every_moved_name_is_found():
    for module, names in MOVED.items():
        for name in names:
            assert callable(pickle.Unpickler(io.BytesIO()).find_class(module, name))


def test_new_pickles_name_only_public_modules():
    operations = pickletools.genops(pickle.dumps((layers(), streams())))
    named = {text for _, text, _ in operations if isinstance(text, str) and text.startswith("gatewise")}
    assert named == {"gatewise", "gatewise.cells", "gatewise.nn"}
