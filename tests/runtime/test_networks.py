"""Networks in model files: saved, stored by an earlier release, damaged and too large."""

import copy
from pathlib import Path

import numpy as np
import pytest
import torch
from guarded import fenced_bytes
from hypothesis import given, settings
from hypothesis import strategies as st
from streaming import assert_close, frames, stepped, whole

import gatewise
from gatewise import Stream, nn
from gatewise.backends.cpu.stream import call, weights
from gatewise.capture.checking import run_with_numpy
from gatewise.errors import ModelFileError
from gatewise.graph.ops import Op
from gatewise.runtime import stored_graph
from gatewise.runtime.model import Model
from gatewise.runtime.modelfile import ModelFile

STORED = Path(__file__).with_name("stored") / "network-v1.safetensors"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def test_a_users_cell_is_stored_as_its_graph(path):
    @gatewise.cell
    def leaky(p, x, h):
        return 0.75 * h + gatewise.ops.relu(p.linear("ih", x) - p.linear("hh", h))

    layer, x = nn.Recurrent(leaky, 3, 5, backend="reference"), frames(6, 1, 3)
    gatewise.save(layer, path)
    assert_close(stepped(Stream(gatewise.load(path)), x), whole(layer, x))


def test_a_file_of_version_1_still_runs():
    embedding, gru, head = torch.nn.Embedding(5, 2), torch.nn.GRU(2, 3), torch.nn.Linear(3, 2)
    arrays = ModelFile.read(STORED).tensors
    for index, part in enumerate((embedding, gru, head)):
        part.load_state_dict(
            {name: torch.from_numpy(arrays[f"{index}.{name}"]) for name in part.state_dict()}
        )
    tokens = torch.tensor([[0], [4], [2], [2]])
    assert_close(stepped(Stream(STORED), tokens.numpy()), head(gru(embedding(tokens))[0]).detach().numpy())


def test_a_tasks_file_holds_each_weight_once(path):
    layer, x = torch.nn.GRU(3, 5), frames(6, 1, 3)
    own = {f"recurrent.{name}": weight.numpy() for name, weight in layer.state_dict().items()}
    del own["recurrent.bias_hh_l0"]
    Stream(layer).model.added_to(ModelFile("example", {}, own)).write(path)
    assert ModelFile.read(path).tensors.keys() == {*own, "network.bias_hh_l0"}
    assert_close(Stream(path).run(x), whole(layer, x))
    ModelFile("example", {}, own).write(path)
    with pytest.raises(ModelFileError, match="cannot be streamed"):
        Stream(path)


def places_in(value, route=()):
    yield route
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from places_in(value[key], (*route, key))


@pytest.fixture(scope="module")
def mamba():
    """It has matrices, sums, slices, transposes and joins."""
    torch.manual_seed(0)
    return Stream(nn.Mamba(2, d_state=3)).model.added_to(ModelFile("network", {}, {}))


def changed(stored, route, value):
    config = target = copy.deepcopy(stored.config)
    for key in route[:-1]:
        target = target[key]
    target[route[-1]] = value
    return ModelFile(stored.kind, config, stored.tensors)


@settings(max_examples=400)
@given(st.data())
def test_any_change_to_the_description_loads_or_is_called_inconsistent(mamba, data):
    route = data.draw(st.sampled_from(list(places_in(mamba.config))[1:]))
    odd = [None, True, "", "nan", "frame", 0.5, 10**400, [], {}, [[]], [1, 1 << 40], *map(str, Op)]
    stored = changed(mamba, route, data.draw(st.integers(-1, 80) | st.sampled_from(odd)))
    try:
        model = Model.from_file(stored, "file")
    except ModelFileError as error:
        assert str(error).startswith("file is inconsistent: ")  # noqa: PT017
    else:
        assert model.initial_state().shape == (model.state_size,)


@pytest.mark.parametrize("seed", range(6))
def test_rewired_graphs_that_load_run_rightly_between_guard_pages(mamba, seed, monkeypatch):
    rng, stored = np.random.default_rng(seed), mamba
    for _ in range(300):
        nodes = stored.config["network"]["step"]["nodes"]
        index = rng.choice([at for at, node in enumerate(nodes) if node[1]])
        route = ("network", "step", "nodes", index, 1, rng.integers(len(nodes[index][1])))
        try:
            model = Model.from_file(other := changed(stored, route, int(rng.integers(index))), "file")
            stored = other
        except ModelFileError:
            pass
    for module in (call, weights):
        monkeypatch.setattr(module, "aligned_zeros", fenced_floats)
    rows = 1 + seed % 2 * 2
    x, out = frames(3, rows, 2), fenced_floats(rows * 2).reshape(rows, 2)
    stream, frame = Stream(model, rows), fenced_floats(rows * 2).reshape(rows, 2)
    for frame[:], expected in zip(x, run_with_numpy(model, [x])[0], strict=True):
        assert_close(stream.step(frame, out), expected)


def fenced_floats(size):
    """Full of NaN, up to a page that may not be touched."""
    return fenced_bytes(4 * size).view(np.float32)


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ([["constant", [], [], "1"]] * stored_graph.MAX_NODES, "50,000 nodes"),
        ([["view", [0], [1 << 30, 2], [[1 << 30, 2], [0, 1], 0]]], "floats for a step"),
        ([["constant", [], [1 << 15] * 2, "1"]], "worked out from weights"),
    ],
)
def test_graphs_past_a_limit_are_refused(mamba, more, message, path):
    changed(mamba, ("network", "step", "nodes"), [["input", [], [2], "frame"], *more]).write(path)
    with pytest.raises(ModelFileError, match=f"limit of .*{message}"):
        Stream(path)


def test_weights_that_do_not_fit_the_graph(mamba, path):
    name, weight = next(iter(mamba.tensors.items()))
    for wrong in (weight.ravel()[1:], weight.astype(np.float16)):
        ModelFile(mamba.kind, mamba.config, {**mamba.tensors, name: wrong}).write(path)
        with pytest.raises(ModelFileError, match=f"inconsistent: {name} should be"):
            gatewise.load(path)
