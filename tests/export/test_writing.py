"""Models written as ONNX, on ONNX Runtime."""

import numpy as np
import onnx
import pytest
import torch
from streaming import assert_close, frames, run_saved, whole

import gatewise
from gatewise import Stream, nn
from gatewise.cells import CELLS

NODES = {
    **dict.fromkeys(("lstm", "peephole", "cifg"), "LSTM"),
    **dict.fromkeys(("gru", "gru_cho"), "GRU"),
    **dict.fromkeys(("rnn", "rnn_relu", "indrnn"), "RNN"),
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


def recurrent_nodes(path):
    onnx.checker.check_model(path, full_check=True)
    return [
        node.op_type for node in onnx.load(path).graph.node if node.op_type in ("LSTM", "GRU", "RNN", "Scan")
    ]


@pytest.mark.parametrize("cell", [*CELLS, "Mamba"])
def test_every_cell_at_any_length_and_batch_with_its_state_carried(cell, path):
    layer = (
        nn.Mamba(5, batch_first=False) if cell == "Mamba" else nn.Recurrent(cell, 5, 11, backend="reference")
    )
    gatewise.save(layer, path)
    assert set(recurrent_nodes(path)) == {NODES.get(cell, "Scan")}
    for x in (frames(9, 4, 5), frames(4, 1, 5)):
        first, rest = (
            {name: np.ones((len(part), x.shape[1], 1), np.float32) for name in layer.cell.inputs}
            for part in (x[:3], x[3:])
        )
        y, *states = run_saved(path, x[:3], **first)
        assert_close(np.concatenate([y, run_saved(path, x[3:], states, **rest)[0]]), whole(layer, x))
    assert_close(Stream(path).run(x), whole(layer, x))


def test_a_chain_with_tokens_a_convolution_and_both_directions(path):
    parts = torch.nn.Embedding(9, 4), torch.nn.Conv1d(4, 3, 2), torch.nn.GRU(3, 5, 2, bidirectional=True)
    norm, tokens = torch.nn.LayerNorm(10), np.arange(14).reshape(7, 2) % 9
    gatewise.save([*parts, norm, torch.nn.Softmax(-1)], path)
    assert recurrent_nodes(path) == ["Scan", *["GRU"] * 4]
    padded = torch.nn.functional.pad(parts[0](torch.from_numpy(tokens)).permute(1, 2, 0), (1, 0))
    expected = norm(parts[2](parts[1](padded).permute(2, 0, 1))[0]).softmax(-1).detach().numpy()
    assert_close(run_saved(path, tokens)[0], expected)
    assert_close(Stream(path, 2).run(tokens), expected)


def test_a_users_cell_with_a_start_and_an_input_of_its_own(path):
    @gatewise.cell(state={"h": gatewise.State(initial=0.5)}, inputs={"gain": 2})
    def scaled(p, x, h, gain):
        return gatewise.ops.tanh(p.linear("ih", x) * gain[0] + h * gain[1])

    layer = nn.Recurrent(scaled, 3, 3, bidirectional=True, backend="reference")
    x, gain = frames(6, 2, 3), frames(6, 2, 2, seed=1)
    expected = whole(layer, x, gain=torch.from_numpy(gain))
    gatewise.save(layer, path)
    assert_close(run_saved(path, x, [np.full((2, 3), 0.5, np.float32)] * 2, gain=gain)[0], expected)
    assert_close(Stream(path, 2).run(x, gain=gain), expected)
