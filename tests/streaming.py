"""What the tests of streams and exports share."""

import os
from collections import defaultdict

# ONNX Runtime sends usage reports unless it finds this when it loads.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import numpy as np
import onnx
import onnxruntime
import torch
from onnx import TensorProto, helper, numpy_helper


def frames(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def stepped(stream, x):
    return np.stack([stream.step(frame) for frame in x])


def whole(module, x, **inputs):
    """What a module in eval mode gives for a (time, batch, ...) array."""
    axis = int(getattr(module, "batch_first", False))
    with torch.no_grad():
        y = module.eval()(torch.from_numpy(x).transpose(0, axis), **inputs)
    return (y[0] if isinstance(y, tuple) else y).transpose(0, axis).numpy()


def assert_close(actual, expected):
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5, equal_nan=False)


def onnx_file(path, nodes, inputs, outputs, constants=None, opset=17):
    """`inputs` has each one's shape. One named "lengths" holds integers."""
    kinds = defaultdict(lambda: TensorProto.FLOAT, lengths=TensorProto.INT32)
    graph = helper.make_graph(
        nodes,
        "test",
        [helper.make_tensor_value_info(name, kinds[name], shape) for name, shape in inputs.items()],
        [helper.make_tensor_value_info(name, kinds[name], None) for name in outputs],
        [numpy_helper.from_array(np.asarray(value), name) for name, value in (constants or {}).items()],
    )
    onnx.save(helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", opset)]), path)


def session(path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return onnxruntime.InferenceSession(path, options)


def run_onnx(path, **feeds):
    return session(path).run(None, feeds)


def run_saved(path, x, states=None, **extras):
    """The output and the next states of a file that `gatewise.save` wrote."""
    running = session(path)
    inputs = running.get_inputs()[1 + len(extras) :]
    states = states or [np.zeros((x.shape[1], *value.shape[1:]), np.float32) for value in inputs]
    feeds = {value.name: state for value, state in zip(inputs, states, strict=True)}
    return running.run(None, {"input": x, **feeds, **extras})
