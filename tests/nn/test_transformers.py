"""transformers' models under `accelerate`, and the built-in cells beside its layers.

The library takes seconds to import, so only a process that runs these tests imports it.
"""

import copy
import logging
import pickle
from importlib import import_module

import pytest
import torch
from support import assert_close, assert_identical, normal, with_gradients

import gatewise
from gatewise import nn
from gatewise.nn.transformers import recurrences, swap

COMMON = {"vocab_size": 20, "hidden_size": 8, "num_hidden_layers": 2, "pad_token_id": 0, "eos_token_id": None}
SETTINGS = {
    "mamba": {"state_size": 4},
    "mamba2": {"num_heads": 4, "head_dim": 4, "n_groups": 2, "state_size": 5, "chunk_size": 4},
    "rwkv": {},
    "qwen3_next": {
        "layer_types": ["linear_attention", "full_attention"],
        "num_attention_heads": 2,
        "head_dim": 8,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 5,
        "linear_value_head_dim": 3,
        "mlp_only_layers": [0, 1],
        "intermediate_size": 8,
    },
}
each_model = pytest.mark.parametrize("kind", SETTINGS)
# The library computes in float32 whatever the model's type, and its chunks round otherwise than steps do.
WHOLE_MODEL = 1e-4
TOKENS = torch.arange(18).view(2, 9) * 7 % 19 + 1
MASK = torch.arange(9) >= torch.tensor([[0], [3]])


def source(kind):
    return import_module(f"transformers.models.{kind}.modeling_{kind}")


def configuration(kind, **settings):
    from transformers import AutoConfig

    return AutoConfig.for_model(kind, **COMMON | SETTINGS.get(kind, {}) | settings)


def unsettled(module):
    with torch.no_grad():
        for name, parameter in module.named_parameters():
            # Decay is slow, so that the state matters.
            parameter.copy_(torch.randn_like(parameter) * 0.4 - 2 * name.endswith("A_log"))
    return module


def pair(kind):
    from transformers import AutoModelForCausalLM

    theirs = unsettled(AutoModelForCausalLM.from_config(configuration(kind)))
    return gatewise.accelerate(copy.deepcopy(theirs)), theirs


@pytest.fixture
def scans(monkeypatch):
    """Grows at each scan."""
    found = []
    for module in (recurrences, swap):
        monkeypatch.setattr(module, "scan", lambda *args: found.append(args) or gatewise.scan(*args))
    return found


def fuses(model, scans):
    scans.clear()
    with torch.no_grad():
        model(TOKENS)
    return bool(scans)


@each_model
def test_training_with_padding(kind, scans, caplog):
    models = pair(kind)
    assert not [record for record in caplog.records if record.name == "gatewise"]
    assert [fuses(model, scans) for model in models] == [True, False]
    results = [
        with_gradients(m.train()(TOKENS, attention_mask=MASK, use_cache=False).logits, m) for m in models
    ]
    assert_close(*results, tolerance=WHOLE_MODEL)


@each_model
def test_generating_goes_on_from_the_cache(kind):
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    ours, theirs = (model.eval().generate(TOKENS, attention_mask=MASK, **options) for model in pair(kind))
    assert_close(ours.logits, theirs.logits, tolerance=WHOLE_MODEL)


@pytest.mark.parametrize(("kind", "name"), [("mamba2", "cache"), ("rwkv", "state"), ("qwen3_next", "cache")])
@torch.no_grad()
def test_several_tokens_go_on_from_the_cache(kind, name):
    def continued(model):
        cache = model.eval()(TOKENS[:, :5], use_cache=True)[name]
        return model(TOKENS[:, 5:], **{name: cache}).logits

    assert_close(*map(continued, pair(kind)), tolerance=WHOLE_MODEL)


@pytest.mark.parametrize("kind", ["mamba2", "rwkv"])
def test_copies_pickles_files_and_the_way_back(kind, scans, tmp_path):
    ours, theirs = (model.eval() for model in pair(kind))
    for twin in (copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert fuses(gatewise.accelerate(twin), scans)
        assert not fuses(gatewise.to_torch(twin), scans)
        assert list(map(type, twin.modules())) == list(map(type, theirs.modules()))
        assert_identical(twin(TOKENS).logits, theirs(TOKENS).logits)
    assert fuses(pickle.loads(pickle.dumps(ours)), scans)
    ours.save_pretrained(tmp_path)
    assert_identical(type(theirs).from_pretrained(tmp_path).state_dict(), theirs.state_dict())


@pytest.mark.parametrize(
    ("kind", "name", "message"),
    [
        ("mamba", "mamba_selective_scan", "has been replaced already"),
        ("mamba2", "segment_sum", "gives other results"),
        ("qwen3_next", "l2norm", "gives other results"),
        ("rwkv", "rwkv_linear_attention", "takes other arguments"),
    ],
)
def test_a_version_that_differs_is_left_alone(kind, name, message, monkeypatch, scans, caplog):
    original = getattr(source(kind), name)
    monkeypatch.setattr(source(kind), name, lambda x, *args, **more: original(1.01 * x + 0.01, *args, **more))
    with caplog.at_level(logging.WARNING, "gatewise"):
        ours, _ = pair(kind)
    assert message in caplog.text
    assert not fuses(ours, scans)


def test_accelerating_draws_nothing_and_works_in_any_mode(scans):
    model = pair("mamba")[1]
    before = torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu"), torch.device("meta"):
        gatewise.accelerate(model)
    assert torch.equal(before, torch.get_rng_state())
    assert fuses(model, scans)


def test_packed_sequences_are_still_refused():
    wrapper = source("mamba").causal_conv1d_fn
    with pytest.raises(ValueError, match="packed sequences"):
        recurrences.causal_convolution(
            wrapper, torch.ones(1, 2, 3), torch.ones(2, 2), seq_idx=torch.zeros(1, 3)
        )


def assert_cell_agrees(name, options, theirs, weights):
    """`weights` are ours by name, as expressions of the parameters of the library's layer."""
    layer = nn.Recurrent(name, 8, 16, batch_first=True, backend="reference", **options)
    x = normal(2, 8, 8, dtype=torch.float32)
    named = {f"{name}_l0": weight for name, weight in weights.items()}
    zeros = {name: torch.zeros_like(own) for name, own in layer.named_parameters() if name.startswith("bias")}
    ours, expected = torch.func.functional_call(layer, zeros | named, (x,), strict=True)[0], theirs(x)
    expected = expected[0] if isinstance(expected, tuple) else expected
    assert_close(with_gradients(ours, x, theirs), with_gradients(expected, x, theirs), tolerance=1e-4)


def bare(layer):
    """Without the convolution and the last projection, which the cells leave out."""
    unsettled(layer.eval()).out_proj = torch.nn.Identity()
    if hasattr(layer, "conv1d"):
        torch.nn.init.ones_(layer.conv1d.weight).requires_grad_(False)
    return layer


def test_the_mamba2_cell_agrees():
    settings = configuration("mamba2", n_groups=1, conv_kernel=1, use_conv_bias=False)
    theirs = bare(source("mamba2").Mamba2Mixer(settings, 0))
    weights = dict(
        zip(("weight_ih", "weight_bc", "weight_dt"), theirs.in_proj.weight.split([32, 10, 4]), strict=True)
    )
    weights |= {"bias_dt": theirs.dt_bias, "A_log": theirs.A_log, "D": theirs.D, "gain": theirs.norm.weight}
    assert_cell_agrees("mamba2", {"heads": 4, "state_size": 5}, theirs, weights)


def test_the_gated_deltanet_cell_agrees():
    sizes = {"linear_num_key_heads": 4, "linear_key_head_dim": 4, "linear_value_head_dim": 4}
    settings = configuration("qwen3_next", linear_conv_kernel_dim=1, **sizes)
    theirs = bare(source("qwen3_next").Qwen3NextGatedDeltaNet(settings, 0))
    weights = {
        "weight_ih": theirs.in_proj_qkvz.weight.view(4, 4, 4, 8).transpose(0, 1).flatten(0, 2),
        "weight_beta": theirs.in_proj_ba.weight[0::2],
        "weight_dt": theirs.in_proj_ba.weight[1::2],
    }
    weights |= {"bias_dt": theirs.dt_bias, "A_log": theirs.A_log, "gain": theirs.norm.weight}
    assert_cell_agrees("gated_deltanet", {"heads": 4}, theirs, weights)


def test_the_mlstm_cell_agrees():
    sizes = {"num_heads": 4, "qk_dim_factor": 2.0, "v_dim_factor": 2.0, "chunk_size": 4}
    theirs = bare(source("xlstm").xLSTMLayer(configuration("xlstm", mode="train", **sizes)))
    theirs.config.gate_soft_cap = 1e6
    weights = {
        "weight_ih": torch.cat([own.weight for own in (theirs.q, theirs.k, theirs.v, theirs.ogate_preact)])
    }
    weights["gain"] = theirs.multihead_norm.weight
    # The norm cancels this bias, so that its gradient is mere rounding.
    theirs.igate_preact.bias.requires_grad_(False)
    for name, gate in (("i", theirs.igate_preact), ("f", theirs.fgate_preact)):
        weights |= {f"weight_{name}": gate.weight, f"bias_{name}": gate.bias}
    assert_cell_agrees("mlstm", {"heads": 4}, theirs, weights)
