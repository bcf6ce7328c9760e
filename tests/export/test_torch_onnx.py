"""`torch.onnx.export` of models that hold our layers."""

import onnx
import pytest
import torch
from streaming import assert_close, run_onnx, session, stepped
from torch.utils._pytree import tree_leaves, tree_map

from gatewise import Stream, nn

pytestmark = pytest.mark.filterwarnings("ignore")


class Tagger(torch.nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer, self.head = layer, torch.nn.Linear(layer(torch.zeros(2, 2, 4))[0].shape[-1], 2)

    def forward(self, x, hx=None, lengths=None):
        y, state = self.layer(x, hx, lengths=lengths)
        return self.head(y), state


@pytest.mark.parametrize(
    ("make", "ragged", "nodes"),
    [
        (lambda: nn.LSTM(4, 6, 2), False, ["LSTM"] * 2),
        (lambda: nn.Recurrent("gru_cho", 4, 6, bidirectional=True, batch_first=True), True, ["GRU"]),
        (lambda: nn.Recurrent("lstm1997", 4, 6, bidirectional=True), True, ["Scan"] * 2),
        (lambda: nn.GRU(4, 6, zoneout=0.2), False, ["Scan"]),
        (lambda: nn.Recurrent("mamba", 4, 6, batch_first=True), True, ["Scan"]),
    ],
)
@torch.no_grad()
def test_other_lengths_and_batches_than_the_example(make, ragged, nodes, tmp_path):
    model, path, free = Tagger(make()).eval(), tmp_path / "model.onnx", torch.export.Dim.DYNAMIC

    def arguments(steps, rows):
        x = 3 * torch.randn(steps, rows, 4).transpose(0, int(model.layer.batch_first)).contiguous()
        return x, model.layer(x)[1], torch.arange(rows) % (steps + 1) if ragged else None

    example, other = arguments(5, 3), arguments(7, 9)
    shapes = {0: free, 1: free}, tree_map(lambda _: {1: free}, example[1]), {0: free} if ragged else None
    with torch.enable_grad():
        torch.onnx.export(model, example, path, dynamic_shapes=shapes, verbose=False)
    assert [node.op_type for node in onnx.load(path).graph.node if node.op_type in nodes] == nodes
    running = session(path)
    feeds = {
        value.name: given.numpy()
        for value, given in zip(running.get_inputs(), tree_leaves(other), strict=False)
    }
    for found, expected in zip(running.run(None, feeds), tree_leaves(model(*other)), strict=True):
        assert_close(found, expected.numpy())
    if not ragged:
        assert_close(stepped(Stream(path, 9), other[0].numpy()), model(other[0])[0].numpy())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["RNN", "LSTM", "GRU"])
def test_a_bare_layer_through_the_torchscript_exporter(name, tmp_path):
    layer, x = getattr(nn, name)(3, 4), torch.randn(5, 2, 3)
    torch.onnx.export(layer, (x,), tmp_path / "bare.onnx", input_names=["x"], dynamo=False)
    assert_close(run_onnx(tmp_path / "bare.onnx", x=x.numpy())[0], layer(x)[0].detach().numpy())
