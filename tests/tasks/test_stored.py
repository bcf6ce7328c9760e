"""Files that a release wrote open in every later one. They are never written again."""

import json
import pickle
from pathlib import Path

import pytest
from tasks.samples import RECIPES

import gatewise
from gatewise.training.objective import mean_loss

STORED = Path(__file__).with_name("stored")
LOSSES = json.loads((STORED / "losses-v1.json").read_text(encoding="utf-8"))


@pytest.mark.parametrize("name", LOSSES)
def test_a_model_of_format_1_still_has_its_loss(name):
    model, data = gatewise.load(STORED / f"{name}-v1.safetensors"), RECIPES[name][1]()
    assert mean_loss(model.network, model.examples(*data)) == pytest.approx(LOSSES[name], rel=1e-4)
    assert model.predict_bytes(data[0][:20])


@pytest.mark.parametrize("name", ["classifier", "words"])
def test_a_pickled_estimator_predicts_as_its_file_does(name):
    unpickled = pickle.loads((STORED / f"{name}-v1.pickle").read_bytes())
    texts = ["the cat says", "yes please"]
    assert unpickled.predict_bytes(texts) == gatewise.load(STORED / f"{name}-v1.safetensors").predict_bytes(
        texts
    )
