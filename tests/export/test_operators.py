"""ONNX's operators against ONNX Runtime. The rows of a table make one graph, so that it is compiled once."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from streaming import frames, onnxruntime

from gatewise import Stream

INPUTS = {
    "x": frames(1, 4, 9),
    "image": frames(1, 4, 6, 7, seed=1),
    "matrix": frames(3, 32, seed=2),
    "positive": np.abs(frames(1, 4, 9, seed=3)) + 0.1,
    "index": np.array([[2, -1, 0]]),
    "signal": frames(1, 24, 1, seed=4),
    "spectrum": frames(1, 6, 2, seed=5),
}
F, U8, I8 = np.float32, np.uint8, np.int8
SCALE, ZERO = F(0.05), U8(120)


def op(name, *inputs, outputs=1, **attributes):
    """An input is a name in INPUTS, a shape for random weights, a constant, or another `op`."""
    return {"name": name, "inputs": inputs, "outputs": outputs, "attributes": attributes}


def levels(*shape, dtype=U8):
    return np.random.default_rng(0).integers(0, 60, shape).astype(dtype)


def quantised(x):
    return op("QuantizeLinear", x, SCALE, ZERO)


def restored(name, *inputs, **attributes):
    return op("DequantizeLinear", op(name, *inputs, SCALE, ZERO, **attributes), SCALE, ZERO)


def branch(name, x):
    result = helper.make_tensor_value_info(name, TensorProto.FLOAT, None)
    return helper.make_graph([helper.make_node(name, [x], [name])], name, [], [result])


UNARY = "Abs Neg Exp Erf Sin Cos Atan Floor Ceil Round Sign Relu Tanh Sigmoid Softplus Softsign Elu Selu Celu"
UNARY += " LeakyRelu HardSigmoid HardSwish ThresholdedRelu Mish Gelu Shrink Softmax LogSoftmax Hardmax"
REDUCED = "Sum Mean Max Min Prod L1 L2 SumSquare LogSumExp"
ELEMENTWISE = [
    *(op(name, "x") for name in UNARY.split()),
    *(op(name, "positive") for name in ("Log", "Sqrt", "Reciprocal")),
    *(op(name, "positive", (4, 1)) for name in ("Add", "Sub", "Mul", "Div", "Pow", "Max", "Min", "PRelu")),
    *(op(f"Reduce{name}", "x", [1], keepdims=0) for name in REDUCED.split()),
    op("Where", op("And", op("Less", "x", "positive"), op("Greater", "x", F(-1))), "x", (9,)),
    op("Clip", "x", None, F(0.3)),
    op("Div", "index", [2]),
    op("Mod", "index", [3]),
    op("Cast", op("Cast", op("Mul", "x", F(3)), to=TensorProto.INT64), to=TensorProto.FLOAT),
    op("ArgMax", "x", axis=2),
    op("TopK", "x", [3], outputs=2),
    op("CumSum", "x", np.int64(2), exclusive=1, reverse=1),
    op("If", np.array(False), then_branch=branch("Exp", "x"), else_branch=branch("Tanh", "x")),
]
WINDOWS = [
    op("Conv", "x", (6, 2, 3), (6,), strides=[2], pads=[2, 1], group=2),
    op("Conv", "x", (4, 1, 3), dilations=[3], group=4, pads=[6, 0]),
    op("Conv", "image", (5, 4, 2, 3), (5,), strides=[1, 2], auto_pad="SAME_LOWER"),
    op("Conv", "image", (8, 1, 3, 3), dilations=[2, 1], pads=[1, 0, 2, 1], group=4),
    op("ConvTranspose", "x", (4, 3, 4), (6,), strides=[3], pads=[1, 2], output_padding=[1], group=2),
    op("ConvTranspose", "image", (4, 2, 2, 3), strides=[1, 2], dilations=[2, 2]),
    op("ConvTranspose", "image", (4, 1, 3, 3), strides=[2, 2], auto_pad="SAME_UPPER", group=4),
    op("MaxPool", "image", kernel_shape=[3, 2], strides=[2, 2], pads=[1, 0, 1, 0], ceil_mode=1),
    op("AveragePool", "image", kernel_shape=[2, 3], pads=[0, 1, 1, 1]),
    op("AveragePool", "x", kernel_shape=[3], strides=[2], pads=[1, 1], count_include_pad=1),
    op("LpPool", "x", kernel_shape=[3]),
    *(op(f"Global{name}Pool", "image") for name in ("Average", "Max")),
    op("Col2Im", "x", [2, 10], [2, 2], strides=[1, 1]),
    op("LRN", "image", size=3, alpha=0.5),
    op("BatchNormalization", "image", (4,), (4,), (4,), F([1, 2, 3, 4])),
    op("InstanceNormalization", "x", (4,), (4,)),
    op("GroupNormalization", "image", (4,), (4,), num_groups=2),
    op("LayerNormalization", "image", (6, 7), (6, 7), axis=2),
    op("RMSNormalization", "x", (9,)),
    op("LpNormalization", "x", axis=1),
    op("MeanVarianceNormalization", "image"),
]
PRODUCTS = [
    op("MatMul", "image", (4, 7, 5)),
    op("MatMul", (3, 4), "x"),
    op("Gemm", "matrix", (5, 32), (5,), transB=1, alpha=0.5, beta=2.0),
    op("Einsum", "x", (4, 9, 3), equation="bgi,gih->bgh"),
    op("Einsum", "x", "positive", equation="...it,...jt->...ij"),
    op("Attention", "image", "image", op("Neg", "image"), is_causal=1),
    op("GRU", "x", (2, 9, 9), (2, 9, 3), (2, 18), hidden_size=3, direction="bidirectional"),
    op(
        "LSTM",
        op("Transpose", "x"),
        (2, 12, 1),
        (2, 12, 3),
        hidden_size=3,
        direction="bidirectional",
        outputs=3,
    ),
    op("RNN", op("Transpose", "x"), (1, 3, 1), (1, 3, 3), hidden_size=3, direction="reverse"),
    op("DFT", "signal", None, np.int64(1), onesided=1),
    op("DFT", "spectrum", np.int64(8), inverse=1),
    op("STFT", "signal", np.int64(4), (8,)),
    op("com.microsoft.FusedConv", "x", (3, 4, 2), (3,), activation="LeakyRelu", activation_params=[0.2]),
    op("com.microsoft.FusedGemm", "matrix", (32, 2), (2,), activation="Relu"),
    op("com.microsoft.FusedMatMul", "x", (4, 3), transA=1, alpha=0.5),
    op("com.microsoft.SkipLayerNormalization", "x", "positive", (9,), (9,), epsilon=1e-3),
    *(
        op(f"com.microsoft.{name}Gelu", "x", *[(9,)] * (name != "Quick"))
        for name in ("Bias", "Fast", "Quick")
    ),
]
MOVES = [
    op("Slice", "image", [-1, 1], [-100, 6], [3, 2], [-2, 3]),
    op("Split", "x", [2, 7], axis=2, outputs=2),
    op("Concat", "x", (1, 2, 9), "positive", axis=1),
    op("Flatten", op("Transpose", "image", perm=[0, 3, 1, 2]), axis=2),
    op("Reshape", "image", [0, -1, 3]),
    op("Expand", "x", [2, 1, 1]),
    op("Tile", "x", [1, 2, 2]),
    *(op("Pad", "x", [0, 1, 2, 0, 0, 3], mode=mode) for mode in ("constant", "reflect", "edge", "wrap")),
    op("Pad", "x", [-2, 1], F(3), [2]),
    op("DepthToSpace", "image", blocksize=2, mode="CRD"),
    op("Trilu", "image", np.int64(1)),
    *(op("Resize", "image", None, F([1, 1, 2, 1.5]), mode=mode) for mode in ("nearest", "linear")),
    op("Gather", "x", [[3, -1], [0, 0]], axis=2),
    op("Gather", "x", op("Neg", "index"), axis=1),
    op("GatherElements", "matrix", "index", axis=1),
    op("GatherND", "image", [[0, 3], [0, 1]]),
    op("GatherND", op("Squeeze", "image", [0]), "index"),
    op("OneHot", "index", np.int64(4), F([-1, 2]), axis=1),
    op("ScatterND", "x", [[0, 2], [0, 0]], (2, 9)),
    op("ScatterND", (4, 32), [[1], [1], [3]], "matrix", reduction="add"),
    op("ScatterND", (4, 32), op("Transpose", "index"), "matrix"),
    op("ScatterElements", "matrix", [[4, 4, 0]], (1, 3), axis=1, reduction="max"),
    op("ScatterElements", (1, 5), "index", op("Cast", "index", to=1), axis=1, reduction="add"),
]
QUANTISED = [
    op("DequantizeLinear", quantised("x"), SCALE, ZERO),
    op("MatMul", "x", op("DequantizeLinear", levels(9, 3, dtype=I8), F([1, 2, 3]), I8([0, 5, -5]))),
    op("Mul", "x", op("DequantizeLinear", levels(4, 9), F([[1, 2]] * 4) / 50, block_size=5)),
    op("DynamicQuantizeLinear", "x", outputs=3),
    op("MatMulInteger", quantised("x"), levels(9, 3), ZERO, U8(30)),
    op("ConvInteger", quantised("x"), levels(2, 4, 3), ZERO, U8(30)),
    op("MatMul", "x", op("Cast", frames(9, 3).astype(np.float16), to=TensorProto.FLOAT)),
    restored("QLinearMatMul", quantised("x"), SCALE, ZERO, levels(9, 3), F(0.0131), U8(30)),
    restored("QLinearConv", quantised("x"), SCALE, ZERO, levels(2, 4, 3), F([0.0131, 0.0217]), U8([30, 30])),
    restored("com.microsoft.QLinearAdd", quantised("x"), SCALE, ZERO, levels(9), F(0.0131), U8(3)),
    restored("com.microsoft.QLinearSigmoid", quantised("x"), SCALE, ZERO),
    op("com.microsoft.QGemm", quantised("matrix"), SCALE, ZERO, levels(2, 32), SCALE, U8(30), transB=1),
    op("com.microsoft.DynamicQuantizeMatMul", "x", levels(9, 3), SCALE, U8(30), (3,)),
    op("com.microsoft.MatMulNBits", "matrix", 4 * levels(5, 2, 8), (10,), K=32, N=5, bits=4, block_size=16),
]


def graph_of(rows):
    nodes, weights = [], []

    def name_of(value):
        if value is None or isinstance(value, str):
            return value or ""
        if isinstance(value, dict):
            return results_of(value)[0]
        array = frames(*value, seed=len(weights)) if isinstance(value, tuple) else np.asarray(value)
        weights.append(numpy_helper.from_array(array, f"w{len(weights)}"))
        return weights[-1].name

    def results_of(row):
        inputs, (domain, _, name) = list(map(name_of, row["inputs"])), row["name"].rpartition(".")
        outputs = [f"{name}_{len(nodes)}_{at}" for at in range(row["outputs"])]
        nodes.append(helper.make_node(name, inputs, outputs, domain=domain, **row["attributes"]))
        return outputs

    outputs = [onnx.ValueInfoProto(name=name) for row in rows for name in results_of(row)]
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(own.dtype), own.shape)
        for name, own in INPUTS.items()
    ]
    # ONNX Runtime's own tools leave nodes in any order.
    graph = helper.make_graph(nodes[::-1], "table", inputs, outputs, weights)
    versions = [helper.make_opsetid("", 23), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=versions, ir_version=11)


@pytest.mark.parametrize("table", ["ELEMENTWISE", "WINDOWS", "PRODUCTS", "MOVES", "QUANTISED"])
def test_operators(table, tmp_path):
    onnx.save(graph_of(globals()[table]), path := tmp_path / "table.onnx")
    first, *others = INPUTS
    # The second stream comes from the cache.
    found, again = (
        Stream(path, example=INPUTS).step(INPUTS[first], **{name: INPUTS[name] for name in others})
        for _ in range(2)
    )
    np.testing.assert_equal(found, again)
    # Its optimiser would round what the quantised weights multiply.
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    peer = onnxruntime.InferenceSession(path, options)
    for output, ours, theirs in zip(peer.get_outputs(), found, peer.run(None, INPUTS), strict=True):
        assert ours.shape == theirs.shape, output.name
        np.testing.assert_allclose(ours, theirs, rtol=2e-5, atol=2e-5, err_msg=output.name)


def test_a_refusal_lists_every_operator(tmp_path):
    rows = [
        op("Det", op("MatMul", "x", (9, 4))),
        op("NonZero", "x"),
        op("Reshape", "x", op("Squeeze", "index")),
    ]
    onnx.save(graph_of(rows), path := tmp_path / "table.onnx")
    with pytest.raises(ValueError, match=r"(?s)(?=.*Det)(?=.*NonZero)(?=.*Reshape.*has to be a constant)"):
        Stream(path, example=INPUTS)


def test_a_name_that_is_not_text(tmp_path):
    content = graph_of([op("Neg", "x")]).SerializeToString()
    (tmp_path / "net.onnx").write_bytes(content.replace(b"Neg_", b"Neg\xff"))
    with pytest.raises(ValueError, match="not text"):
        Stream(tmp_path / "net.onnx")


def test_external_weights_behind_symbolic_links(tmp_path):
    """As in a model hub's cache, where each file is a link to a blob of another name."""
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshot"
    blobs.mkdir(), snapshot.mkdir()
    model = graph_of([op("MatMul", "x", (9, 4))])
    onnx.save(model, blobs / "1", save_as_external_data=True, location="net.data", size_threshold=0)
    (snapshot / "net.onnx").symlink_to(blobs / "1")
    (snapshot / "net.data").symlink_to((blobs / "net.data").rename(blobs / "2"))
    found = Stream(snapshot / "net.onnx", example=INPUTS).step(INPUTS["x"], **dict(list(INPUTS.items())[1:]))
    np.testing.assert_allclose(found, INPUTS["x"] @ frames(9, 4), atol=1e-5)
