"""`scan` under torch's tools, and in a stream."""

import numpy as np
import onnxruntime
import pytest
import torch
from loops import LayerNormGRU, assert_equals_loop, build, loop, results_and_gradients
from torch.func import functional_call, grad, jvp, vmap

import gatewise


class Network(torch.nn.Module):
    def __init__(self, run=gatewise.scan):
        super().__init__()
        torch.manual_seed(0)
        self.run, self.cell, self.head = run, LayerNormGRU(4, 5), torch.nn.Linear(5, 2)

    def forward(self, xs):
        def step(h, x):
            h, y = self.cell(h, x)
            return h, self.head(y)

        return self.run(step, xs.new_zeros(xs.shape[1], 5), xs.tanh())[1] * 2


def inputs(steps=6, rows=3):
    return torch.randn(steps, rows, 4, generator=torch.Generator().manual_seed(0))


def test_compile_has_one_graph():
    ours, theirs = Network(), Network(loop)
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    for x in (inputs(), inputs(9, 2)):
        found = results_and_gradients(lambda x=x: compiled(x), ours.parameters(), retain=False)
        torch.testing.assert_close(found, results_and_gradients(lambda x=x: theirs(x), theirs.parameters()))


def test_function_transforms():
    def transformed(model):
        def loss(weights, x):
            return functional_call(model, weights, (x,)).square().sum()

        weights, x = dict(model.named_parameters()), inputs()
        return vmap(grad(loss), (None, 1))(weights, x[:, :, None]), jvp(model, (x,), (x.cos(),))

    torch.testing.assert_close(transformed(Network()), transformed(Network(loop)))


def test_autocast():
    with torch.autocast("cpu", torch.bfloat16):
        found, expected = Network()(inputs()), Network(loop)(inputs())
    torch.testing.assert_close(found, expected, atol=0.05, rtol=0.05)


def test_inference_mode():
    with torch.inference_mode():
        torch.testing.assert_close(Network()(inputs()), Network(loop)(inputs()))


def test_export_leaves_time_and_batch_open(tmp_path):
    axes = [{0: torch.export.Dim("time"), 1: torch.export.Dim("batch")}]
    torch.export.save(torch.export.export(Network(), (inputs(),), dynamic_shapes=axes), tmp_path / "a.pt2")
    x = inputs(9, 2)
    torch.testing.assert_close(torch.export.load(tmp_path / "a.pt2").module()(x), Network(loop)(x))


@pytest.mark.parametrize("exporter", ["gatewise", "torch"])
def test_onnx(exporter, tmp_path):
    path, x = tmp_path / "a.onnx", inputs()
    if exporter == "torch":
        torch.onnx.export(Network().eval(), (x,), path, verbose=False)
    else:
        gatewise.save(Network(), path, input_size=4)
    session = onnxruntime.InferenceSession(path)
    feeds = {
        own.name: np.zeros([3 if isinstance(n, str) else n for n in own.shape], "f")
        for own in session.get_inputs()[1:]
    }
    found = session.run(None, feeds | {session.get_inputs()[0].name: x.numpy()})[0]
    np.testing.assert_allclose(found, Network(loop)(x).detach(), atol=1e-5)


def test_stream():
    stream, x = gatewise.Stream(Network(), batch=3, input_size=4), inputs()
    found = np.stack([stream.step(frame.numpy()) for frame in x])
    np.testing.assert_allclose(found, Network(loop)(x).detach(), atol=1e-5)


def test_triton_runs_what_fits_it_and_names_the_rest():
    pytest.importorskip("triton")
    assert_equals_loop(build("lstm_cell", dtype=torch.float32), 1e-5, backend="triton", reverse=True)
    with pytest.raises(ValueError, match="lacks"):
        assert_equals_loop(build("greedy_decoder", dtype=torch.float32), backend="triton")
