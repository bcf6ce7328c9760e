"""Comparisons and small builders that the tests of layers and cells share."""

import pytest
import torch
from torch.nn.utils.rnn import PackedSequence

from gatewise import nn

TOLERANCE = {torch.float32: 1e-5, torch.float64: 1e-10}
# Each pair of sizes compiles its own kernels. With these, a second bidirectional layer reuses the first's.
INPUT, HIDDEN = 10, 5
STEPS, ROWS, LENGTHS = 7, 4, [3, 7, 1, 5]

# These are slow to compile, and take the same ways through the layer as `mlstm`, which stands for them.
LIKE_MLSTM = ("mamba2", "gated_deltanet", "rwkv7")
STOCK, SINGLE_STEP = ["RNN", "LSTM", "GRU"], ["RNNCell", "LSTMCell", "GRUCell"]
each_layer = pytest.mark.parametrize("name", [*STOCK, "Recurrent"])
each_module = pytest.mark.parametrize("name", [*STOCK, "Recurrent", *SINGLE_STEP])


def tensors_in(value):
    """The tensors of nested results, in order."""
    if isinstance(value, PackedSequence):
        return [value.data]
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, tuple | list):
        return [tensor for part in value for tensor in tensors_in(part)]
    return [value] if isinstance(value, torch.Tensor) else []


def assert_close(actual, expected, tolerance=None):
    """Each tensor is within its type's tolerance of the expected one's largest value."""
    actual, expected = tensors_in(actual), tensors_in(expected)
    assert len(actual) == len(expected) > 0
    for index, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), f"tensor {index}"
        if ours.numel():
            error, largest = (ours - theirs).abs().max().item(), theirs.abs().max().item()
            allowed = TOLERANCE[ours.dtype] if tolerance is None else tolerance
            assert error <= allowed * largest, f"tensor {index} is off by {error:.1e} of {largest:.1e}"


def assert_identical(actual, expected):
    assert_close(actual, expected, tolerance=0)


def loss_of(results):
    """A sum with fixed, uneven weights, so that gradients in the wrong place do not pass."""
    generator = torch.Generator().manual_seed(1)
    return sum(
        (tensor * torch.randn(tensor.shape, generator=generator).to(tensor)).sum()
        for tensor in tensors_in(results)
    )


def with_gradients(results, *sources):
    """`results`, then their loss's gradient for each tensor or module's parameter that takes one."""
    listed = [list(s.parameters()) if isinstance(s, torch.nn.Module) else s for s in sources]
    wanted = [tensor for tensor in tensors_in(listed) if tensor.requires_grad]
    return results, torch.autograd.grad(loss_of(results), wanted, materialize_grads=True)


def outcome(module, *args, **keywords):
    """The results of a call, and the gradients of its arguments and of the module's parameters."""
    return with_gradients(module(*args, **keywords), args, keywords, module)


def normal(*shape, dtype=torch.float64):
    return torch.randn(*shape, dtype=dtype, requires_grad=True)


def sequences(dtype=torch.float64):
    return normal(STEPS, ROWS, INPUT, dtype=dtype)


def twins(name, *args, dtype=torch.float64, **keywords):
    """Our module and torch's, with the same weights. "Recurrent" stands beside torch's LSTM."""
    sizes = args or (INPUT, HIDDEN)
    if name == "Recurrent":
        theirs = torch.nn.LSTM(*sizes, dtype=dtype, **keywords)
        ours = nn.Recurrent("lstm", *sizes, dtype=dtype, **keywords)
    else:
        theirs = getattr(torch.nn, name)(*sizes, dtype=dtype, **keywords)
        ours = getattr(nn, name)(*sizes, dtype=dtype, **keywords)
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


def input_for(name, dtype=torch.float64):
    """A batch of sequences for a layer, or one step of it for a `*Cell`."""
    return normal(ROWS, INPUT, dtype=dtype) if name.endswith("Cell") else sequences(dtype)


def assert_agree(name, use, dtype=torch.float64, **keywords):
    """`use(module, x)` gives the same for our module as for torch's, also when the call is a repeat."""
    ours, theirs = twins(name, dtype=dtype, **keywords)
    x = input_for(name, dtype)
    expected = use(theirs, x)
    assert_close(use(ours, x), expected)
    assert_close(use(ours, x), expected)


def recurrent(cell, dtype=torch.float64, **keywords):
    return nn.Recurrent(cell, INPUT, HIDDEN, dtype=dtype, **keywords)


def map_state(function, state):
    return tuple(map(function, state)) if isinstance(state, tuple) else function(state)


def state_like(state):
    """A random state shaped like `state`. Positive, because some cells divide by theirs."""
    return map_state(lambda part: (torch.rand_like(part) + 0.5).requires_grad_(), state)


def random_state(layer, *rows):
    """A state for a layer of ours; `rows` are the axes between the layers' and the features'."""
    count, dtype = layer.num_layers * (1 + layer.bidirectional), next(layer.parameters()).dtype
    shapes = layer.traced_layers()[0].state_shapes
    parts = tuple(torch.empty(count, *rows, *shape, dtype=dtype) for shape in shapes)
    return state_like(parts if len(parts) > 1 else parts[0])


def through_packing(layer, x, hx, lengths):
    """What `lengths=` stands for, spelled as torch's layers need it."""
    utilities, first = torch.nn.utils.rnn, layer.batch_first
    output, state = layer(utilities.pack_padded_sequence(x, lengths, first, enforce_sorted=False), hx)
    return utilities.pad_packed_sequence(output, first, total_length=x.shape[int(first)])[0], state


def passes_gradcheck(layer, x, hx, **keywords):
    """Finite differences agree with the gradients of the input, the state and every parameter."""
    names, states = [name for name, _ in layer.named_parameters()], tensors_in(hx)

    def run(x, *tensors):
        torch.manual_seed(0)
        weights = dict(zip(names, tensors[len(states) :], strict=True))
        results = torch.func.functional_call(layer, weights, (x, tensors[: len(states)]), keywords)
        return tuple(tensors_in(results))

    arguments = (x, *states, *layer.parameters())
    return torch.autograd.gradcheck(run, arguments, fast_mode=True, atol=1e-7, rtol=1e-5)
