"""Files that a release wrote open in every later one. They are never written again."""

import json
import pickle
from pathlib import Path

import pytest
from cli.running import status_of
from tasks.samples import RECIPES

import gatewise
from gatewise.training.objective import mean_loss

STORED = Path(__file__).with_name("stored")
PREDICTIONS = json.loads((STORED / "predictions-v1.json").read_text(encoding="utf-8"))
LOSSES = json.loads((STORED / "losses-v1.json").read_text(encoding="utf-8"))


@pytest.mark.parametrize("name", LOSSES)
def test_a_model_of_format_1_still_has_its_loss(name):
    model, data = gatewise.load(STORED / f"{name}-v1.safetensors"), RECIPES[name][1]()
    assert mean_loss(model.network, model.examples(*data)) == pytest.approx(LOSSES[name], rel=1e-4)


@pytest.mark.parametrize("name", PREDICTIONS)
def test_a_model_of_format_1_predicts_what_its_release_did_also_once_converted(name, tmp_path):
    path = STORED / f"{'classifier' if name == 'text' else name}-v1.safetensors"
    data, draws = RECIPES[name][1]()[0], name == "forecaster"
    data, options = (data, {"samples": 10_000}) if draws else (data[:12], {})
    written = gatewise.load(path).predict_bytes(data, "rows.jsonl", **options)
    for line, row in zip(written.splitlines(), PREDICTIONS[name], strict=True):
        # Quantiles of 10,000 other draws differ by about a hundredth of this range.
        tolerance = 0.05 * (row["q0.9"] - row["q0.1"]) if draws else 2e-4
        assert {key: json.loads(line)[key] for key in row} == pytest.approx(row, abs=tolerance)
    assert status_of("convert", path, "-o", tmp_path / "new") == 0
    assert gatewise.load(tmp_path / "new").predict_bytes(data, "rows.jsonl", **options) == written


@pytest.mark.parametrize("name", ["classifier", "words"])
def test_a_pickled_estimator_predicts_as_its_file_does(name):
    unpickled = pickle.loads((STORED / f"{name}-v1.pickle").read_bytes())
    texts = ["the cat says", "yes please"]
    assert unpickled.predict_bytes(texts) == gatewise.load(STORED / f"{name}-v1.safetensors").predict_bytes(
        texts
    )
