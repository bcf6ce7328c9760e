"""What every task owes its users, checked for each of them."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tasks.samples import RECIPES, SMALL, trained, untrained, waves

import gatewise
from gatewise.errors import InputError, ModelFileError
from gatewise.graph.functions import tanh
from gatewise.runtime.modelfile import ModelFile
from gatewise.training import checkpoint
from gatewise.training.history import Progress

every_task = pytest.mark.parametrize("name", RECIPES)


def assert_same_weights(model, other):
    torch.testing.assert_close(model.network.state_dict(), other.network.state_dict(), rtol=0, atol=0)


@every_task
def test_a_loaded_model_is_the_saved_one(name, tmp_path):
    model, data = trained(name), RECIPES[name][1]()
    model.save(tmp_path / "model")
    loaded = gatewise.load(tmp_path / "model")
    assert (type(loaded), loaded.settings, loaded.history) == (type(model), model.settings, model.history)
    assert loaded.evaluate(*data) == model.evaluate(*data)
    assert loaded.predict_bytes(data[0][:20]) == model.predict_bytes(data[0][:20])


@every_task
def test_batches_hold_each_example_once_and_lead_to_every_weight(name):
    model, data = trained(name), RECIPES[name][1]()
    rows, batches = zip(*model.batches(*data), strict=True)
    assert sorted(np.concatenate(rows)) == list(range(len(model.examples(*data).lengths)))
    gradients = torch.autograd.grad(
        model.network.loss(batches[0]).total, [own for own in model.network.parameters() if own.requires_grad]
    )
    assert all(gradient.to_dense().isfinite().all() for gradient in gradients)


class Accident(Progress):
    def __init__(self, epoch, step, action):
        self.when, self.action = (epoch, step), action

    def step(self, epoch, done, total):
        if (epoch, done) == self.when:
            self.action()


def lose_power():
    raise SystemExit


@every_task
def test_a_resumed_run_ends_with_the_weights_of_an_unbroken_one(name, tmp_path):
    model, data = untrained(name, epochs=2, dropout=0.2)
    unbroken = untrained(name, epochs=2, dropout=0.2)[0].fit(*data)
    resumed = {"checkpoint": tmp_path / "checkpoint", "resume": True}
    with pytest.raises(SystemExit):
        model.fit(*data, progress=Accident(1, 3, lose_power), **resumed)
    assert model.fit(*data, max_time=1e-6, **resumed).history.stop == "max_time"
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    model.fit(*data, progress=Accident(2, 1, lambda: signal.raise_signal(signal.SIGINT)), **resumed)
    signal.signal(signal.SIGINT, previous)
    assert model.history.stop == "interrupted"
    steps = []
    model.fit(*data, progress=Accident(1, 1, lambda: steps.append("again")), **resumed)
    assert (steps, model.history) == ([], unbroken.history)
    assert_same_weights(model, unbroken)


def test_a_checkpoint_serves_only_its_own_settings_and_data(tmp_path):
    model, (arrays, labels) = untrained("signals", epochs=1)
    model.fit(arrays, labels, checkpoint=tmp_path / "checkpoint")
    with pytest.raises(InputError, match="other seed"):
        model.fit(arrays, labels, checkpoint=tmp_path / "checkpoint", resume=True, seed=1)
    arrays[3][0, 0] += 1
    with pytest.raises(InputError, match="other data"):
        model.fit(arrays, labels, checkpoint=tmp_path / "checkpoint", resume=True)


def test_a_full_disk_costs_the_checkpoint_and_not_the_run(tmp_path, monkeypatch, caplog):
    def full(*_):
        raise OSError(28, "No space left on device")

    trained("signals").save(tmp_path / "model")
    before = (tmp_path / "model").read_bytes()
    monkeypatch.setattr(os, "fsync", full)
    monkeypatch.setattr(checkpoint, "_SECONDS_BETWEEN", 0)
    model, data = untrained("signals", epochs=1)
    assert model.fit(*data, checkpoint=tmp_path / "checkpoint").history.stop == "epochs"
    assert "No space left" in caplog.text
    with pytest.raises(InputError, match="No space left"):
        model.save(tmp_path / "model")
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"model": before}


def test_a_failed_fit_leaves_the_model_as_it_was():
    model, (arrays, labels) = untrained("signals", epochs=1)
    before = model.fit(arrays, labels).predict_proba(arrays)
    with pytest.raises(InputError, match="at least two"):
        model.fit(arrays, ["same"] * len(arrays))
    np.testing.assert_array_equal(model.predict_proba(arrays), before)


@pytest.mark.skipif(sys.platform != "linux", reason="names the loopback interface")
def test_two_processes_take_the_steps_of_one(tmp_path):
    script = Path(__file__).with_name("two_processes.py")
    launch = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
    ]
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo",
        "PYTHONPATH": os.pathsep.join([str(script.parents[1]), *sys.path]),
        "OMP_NUM_THREADS": "1",
    }
    run = subprocess.run(
        [sys.executable, *launch, script, tmp_path], env=environment, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr
    for name in RECIPES:
        # Batches of three give the processes two rows and one; a last batch of one leaves the second idle.
        model, data = untrained(name, epochs=1, dropout=0, batch_size=3, learning_rate=1e-4)
        alone = model.fit(*(part[:40] if name != "steps" else part[:200] for part in data))
        together = gatewise.load(tmp_path / name)
        np.testing.assert_allclose(together.history.gradient_norms, alone.history.gradient_norms, rtol=1e-4)
        np.testing.assert_allclose(together.history.losses, alone.history.losses, rtol=1e-4, atol=1e-6)
        torch.testing.assert_close(together.network.state_dict(), alone.network.state_dict())
    assert_same_weights(gatewise.load(tmp_path / "resumed"), gatewise.load(tmp_path / "unbroken"))


@gatewise.cell
def leaky(p, x, h):
    return 0.5 * h + 0.5 * tanh(p.linear("ih", x) + p.linear("hh", h))


def test_an_own_cell_is_stored_as_a_graph_and_checked_on_loading(tmp_path):
    arrays, labels = waves(20)
    model = gatewise.Classifier(cell=leaky, epochs=1, **SMALL).fit(arrays, labels)
    model.save(tmp_path / "model")
    loaded = gatewise.load(tmp_path / "model")
    assert loaded.settings.cell is not leaky
    np.testing.assert_array_equal(loaded.predict_proba(arrays), model.predict_proba(arrays))
    stored = ModelFile.read(tmp_path / "model")
    stored.config["cell"]["graphs"]["16 16"]["parameters"][0][1] = [16, 2]
    stored.write(tmp_path / "model")
    with pytest.raises(ModelFileError, match="do not match its graph"):
        gatewise.load(tmp_path / "model")


def leaves(value, path=()):
    """The path to each entry of nested JSON, taking only the first of a list's."""
    entries = (
        value.items() if isinstance(value, dict) else enumerate(value[:1]) if isinstance(value, list) else ()
    )
    return [path] * bool(path) + [leaf for key, entry in entries for leaf in leaves(entry, (*path, key))]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name in RECIPES:
        trained(name).save(folder / name)
    return folder


@settings(max_examples=150)
@given(st.sampled_from(list(RECIPES)), st.data(), st.sampled_from([None, -1, 10**12, 0.5, "x", [], {}, [[]]]))
def test_a_description_with_any_entry_changed_loads_or_is_refused(files, name, data, value):
    stored = ModelFile.read(files / name)
    entry = {key: each for key, each in stored.config.items() if key != "network"}
    *path, last = data.draw(st.sampled_from(leaves(entry)))
    entry = stored.config
    for key in path:
        entry = entry[key]
    entry[last] = value
    stored.write(files / "changed")
    try:
        loaded = gatewise.load(files / "changed")
    except ModelFileError:
        return
    assert_same_weights(loaded, trained(name))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"horizon": 3}, "no option 'horizon'"),
        ({"device": "gpu"}, "no device named"),
        ({"device": "cuda:99"}, "cannot use"),
    ],
)
def test_a_wrong_option_is_named(options, message):
    with pytest.raises(InputError, match=message):
        gatewise.Classifier().fit(*waves(4), **options)
