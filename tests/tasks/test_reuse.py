"""Estimators that are subclassed, loaded and fitted again, or partly frozen."""

import numpy as np
import pytest
import torch
from tasks.samples import SMALL, sentences, shops, story, trained, waves

import gatewise
from gatewise.errors import InputError
from gatewise.graph.functions import sigmoid, tanh
from gatewise.training.history import Progress


@gatewise.cell(keep="f")
def gated(p, x, h):
    f = p.show(f=sigmoid(p.linear("f", x)))
    return f * h + (1 - f) * tanh(p.linear("ih", x) + p.linear("hh", h)) * p.parameter("gain", init=1.5)


@gatewise.cell
def drawn(p, x, h):
    return tanh(p.linear("ih", x, init=lambda uniform: uniform - 0.5) + h)


def test_a_loaded_own_cell_trains_as_the_cell_itself_does(tmp_path):
    model = gatewise.Classifier(cell=gated, epochs=1, **SMALL).fit(*waves(20))
    model.save(tmp_path / "first")
    gatewise.load(tmp_path / "first").save(tmp_path / "second")
    again = gatewise.load(tmp_path / "second").fit(*waves(20))
    torch.testing.assert_close(again.network.state_dict(), model.network.state_dict(), rtol=0, atol=0)


def test_initial_values_that_a_file_cannot_hold_need_the_cell_again(tmp_path):
    model = gatewise.Classifier(cell=drawn, epochs=1, **SMALL).fit(*waves(20))
    model.save(tmp_path / "first")
    gatewise.load(tmp_path / "first").save(tmp_path / "second")
    loaded = gatewise.load(tmp_path / "second")
    with pytest.raises(InputError, match="give the cell again with cell="):
        loaded.fit(*waves(20))
    assert loaded.fit(*waves(20), cell=drawn).history == model.history


class Shouting(gatewise.LanguageModel):
    def __init__(self, mark, **options):
        super().__init__(**options)
        self.mark = mark


def test_a_subclass_keeps_its_arguments_and_is_saved_whole(tmp_path):
    model = Shouting("!", epochs=1, **SMALL).fit(["old words"] * 9)
    assert "old" in model.vocabulary.tokens
    model.fit(story(30))
    assert (model.mark, "old" in model.vocabulary.tokens) == ("!", False)
    gatewise.save(model, tmp_path / "model")
    assert gatewise.load(tmp_path / "model").vocabulary.tokens == model.vocabulary.tokens
    loaded = Shouting.load(tmp_path / "model", mark="?")
    assert (loaded.mark, loaded.settings) == ("?", model.settings)


@pytest.mark.parametrize("options", [{"hidden_size": 3}, {"epochs": 1}, {"static": "kind"}, {"horizon": 2}])
def test_an_option_of_training_is_refused_afterwards(options):
    model = trained("forecaster")
    for method in (model.predict, model.evaluate, model.sample_paths):
        with pytest.raises(InputError, match=f"{next(iter(options))} cannot change"):
            method(shops(), **options)
    assert len(model.predict(shops(), hidden_size=16, samples=5)) == 21


def test_targets_that_a_task_would_ignore_are_refused():
    with pytest.raises(InputError, match="leave out the targets"):
        gatewise.Forecaster().fit(np.arange(50.0), np.arange(50.0))


class Freezing(gatewise.Tagger, Progress):
    """Freezes a table and a matrix from the start, and another matrix after the first epoch."""

    def _build(self):
        network = self.built[0] = super()._build()
        for part in (network.embedding, network.speller):
            part.requires_grad_(False)
        self.built[1] = {name: weight.clone() for name, weight in network.named_parameters()}
        return network

    def epoch(self, epoch):
        self.built[0].letters.requires_grad_(False)

    def step(self, epoch, done, total):
        self.built[2].append(self.built[0].letters.weight.sum().item())


def test_frozen_weights_stay_as_they_are():
    model = Freezing(epochs=2, **SMALL)
    model.built = [None, None, []]
    weights = dict(model.fit(*sentences(20), progress=model).network.named_parameters())
    unmoved = {name for name, first in model.built[1].items() if torch.equal(weights[name], first)}
    assert unmoved == {name for name in weights if name.startswith(("embedding", "speller"))}
    assert len(set(model.built[2])) == model.history.epochs[0].steps
