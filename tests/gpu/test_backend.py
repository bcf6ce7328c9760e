"""What asks for the Triton back end, what it refuses, and what its kernels are made of."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import assert_close, assert_identical, outcome

import gatewise
from gatewise import nn
from gatewise.backends.triton import kernel, program
from gatewise.backends.triton.source import Source
from gatewise.graph.passes.lowering import lower

ROOT = Path(__file__).parents[2]


def layer_and_input(steps=3, cell="lstm", **options):
    return nn.Recurrent(cell, 3, 4, backend="triton", **options), torch.randn(steps, 2, 3, requires_grad=True)


def test_a_step_adds_no_launch_while_the_matrices_fit_and_one_each_way_past_that(regime, watcher):
    counts = []
    for steps in (2, 3):
        watcher.launches.clear()
        outcome(*layer_and_input(steps))
        counts.append(len(watcher.launches))
    # With the limit below 0, the replay of the states goes step by step as well.
    assert counts[1] - counts[0] == (0 if regime == "one launch" else 3)


def test_the_size_of_the_recurrent_matrices_picks_the_regime(watcher):
    for size, frames in ((362, {"row_steps", "forward"}), (363, {"row_steps"})):
        layer = lower(nn.LSTM(1, size).as_stack().layers[0].step).step
        planned = program.forward_program(layer, "float32", False)
        found = [each for phase in program.Phase for each in planned.kernels(phase, 1) if each]
        assert {each.frame for each in found} == frames


def test_the_watcher_notices_a_missing_barrier(watcher, monkeypatch):
    line = Source.line
    monkeypatch.setattr(Source, "line", lambda self, text: "barrier" in text or line(self, text))
    layer, x = layer_and_input(cell=gatewise.cell(lambda p, x, h: p.linear("a", h) + x.sum()))
    layer(x)
    assert watcher.faults == {"no barrier between threads"}
    watcher.faults.clear()


def test_tf32_follows_torchs_setting(watcher):
    layer, x = layer_and_input()

    def uses_tf32():
        watcher.launches.clear()
        layer(x)
        return any("tf32" in launched.text for launched in watcher.launches)

    assert not uses_tf32()
    try:
        torch.set_float32_matmul_precision("high")
        assert uses_tf32()
    finally:
        torch.set_float32_matmul_precision("highest")
    assert not uses_tf32()


def test_names_never_reach_a_kernels_source(watcher):
    def texts(name):
        def equations(p, x, h):
            return p.linear(name, x) * p.parameter(f"{name}_gain") + h * float("inf")

        equations.__name__ = name
        watcher.launches.clear()
        outcome(*layer_and_input(cell=gatewise.cell(equations)))
        return [launched.text for launched in watcher.launches]

    assert texts("plain") == texts("كلمة_import_os") != []


def test_results_can_be_changed_in_place_and_differentiated_twice():
    layer, x = layer_and_input()
    reference = nn.Recurrent("lstm", 3, 4, backend="reference")
    reference.load_state_dict(layer.state_dict())
    layer.weight_ih_l0.requires_grad = reference.weight_ih_l0.requires_grad = False

    def gradients(module):
        loss = module(x)[0].mul_(2).square().sum()
        first, again = (torch.autograd.grad(loss, x, retain_graph=True) for _ in range(2))
        assert_identical(first, again)
        (slope,) = torch.autograd.grad(loss, x, create_graph=True)
        return first, torch.autograd.grad(slope.square().sum(), module.weight_hh_l0)

    assert_close(gradients(layer), gradients(reference))


def test_no_steps_launch_nothing(watcher):
    layer, x = layer_and_input()
    assert not layer(x, lengths=[0, 0])[0].any()
    assert not watcher.launches


def test_refusals_give_the_reason(monkeypatch):
    layer, x = layer_and_input(cell=gatewise.cell(lambda p, x, h: p.linear("a", x) + h))
    with monkeypatch.context() as patch:
        patch.setattr(kernel, "MOST_TENSORS", 1)
        with pytest.raises(ValueError, match="would take 2 tensors, and the limit is 1"):
            layer(x)
    with pytest.raises(ValueError, match=r"cannot run torch\.float64"):
        layer.double()(x.double())
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    with pytest.raises(ValueError, match="needs tensors on a CUDA device, not on cpu"):
        layer.float()(x)


def test_a_missing_triton_names_the_extra(monkeypatch):
    for name in ("gatewise.nn._execution.launch.gpu", kernel.__name__):
        monkeypatch.delitem(sys.modules, name, raising=False)
    monkeypatch.setitem(sys.modules, "triton", None)
    layer, x = layer_and_input()
    with pytest.raises(ModuleNotFoundError, match=r'pip install "\.\[triton\]"'):
        layer(x)


@pytest.mark.parametrize(("interpret", "flags"), [("1", []), ("0", ["--compile"])], ids=["run", "compile"])
def test_the_gpu_command(interpret, flags, request):
    cache = str(request.config.cache.mkdir("triton"))
    done = subprocess.run(
        [sys.executable, "-m", "benchmarks.gpu", "--tiny", "--cells", "gru", *flags],
        cwd=ROOT,
        env=os.environ | {"TRITON_INTERPRET": interpret, "TRITON_CACHE_DIR": cache},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("| `gru` |") == 3
