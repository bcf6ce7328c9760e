import math

import numpy as np
import pytest
import torch
from tasks.samples import story, trained, untrained

import gatewise
from gatewise.data.text.corpus import encode_corpus, read_corpus
from gatewise.errors import InputError
from gatewise.tasks import layers
from gatewise.tasks.lm import cross_entropy


def test_perplexity_is_near_the_texts_own_and_equals_one_pass_of_the_stream():
    model, lines = trained("words"), story(1000, seed=1)
    scores = model.evaluate(lines)
    assert math.log(2) / 5 - 0.002 < scores["nats_per_token"] < math.log(2) / 5 + 0.05
    tokens = encode_corpus(read_corpus(lines), model.vocabulary)
    logits = torch.from_numpy(gatewise.Stream(model).run(tokens[:-1, None])[:, 0])
    nats = torch.nn.functional.cross_entropy(logits, torch.from_numpy(tokens[1:]).long()).item()
    assert len(logits) == 5000
    assert scores == pytest.approx({"perplexity": math.exp(nats), "nats_per_token": nats}, rel=1e-5)


def test_the_state_crosses_the_edges_of_windows():
    model, (lines,) = untrained("words", dropout=0)
    objective = model._objective(lines, None, None, np.random.default_rng(0))
    batches = objective.batches(np.random.default_rng(0))
    in_windows = sum(objective.loss(batch, slice(None)).total for batch in batches)
    objective.window = 10**6
    torch.testing.assert_close(in_windows, objective.loss(batches[0], slice(None)).total)


def test_generation_follows_its_seed_temperature_and_top_k():
    model = trained("words")
    assert model.generate("the dog", 4, temperature=0) == "the dog says woof\nthe"
    assert model.generate("the dog ", 4, top_k=1) == "the dog says woof\nthe"
    assert model.generate(seed=1) == model.generate(seed=1) != model.generate(seed=2)
    words = [model.generate("the", 1, temperature=50, top_k=2, seed=seed).split()[1] for seed in range(40)]
    assert set(words) == {"cat", "dog"}
    assert "<unk>" not in model.generate("zebra", 500, temperature=50, seed=0)
    with pytest.raises(InputError, match="temperature"):
        model.generate(temperature=-1)


@pytest.mark.parametrize("unit", ["word", "char", "subword"])
def test_suggestions_are_whole_words_with_their_chances(unit, tmp_path):
    model, data = untrained("words", unit=unit, epochs=5, vocabulary=280)
    model.fit(*data).save(tmp_path / "model")
    words, chances = zip(*gatewise.load(tmp_path / "model").suggest("the", 2), strict=True)
    assert set(words) == {"cat", "dog"}
    assert 0.8 < sum(chances) <= 1


def test_a_lines_log_probability_is_that_of_evaluating_it_alone():
    model, lines = trained("words"), ["the cat says meow", "", "dog dog"]
    expected = [
        -5 * model.evaluate(lines[:1])["nats_per_token"],
        -3 * model.evaluate(lines[2:])["nats_per_token"],
    ]
    assert model.predict_table(lines).columns[-1][::2].to_list() == pytest.approx(expected, abs=1e-3)


def test_a_text_of_two_words_trains_and_an_empty_one_is_refused():
    model = untrained("words", epochs=1)[0]
    assert model.fit(["hello there"]).evaluate(["hello stranger"])["perplexity"] < 100
    with pytest.raises(InputError, match="has no text"):
        model.fit([" ", ""])


@pytest.mark.parametrize(("bfloat16", "tolerance"), [(False, 1e-5), (True, 2e-2)])
def test_the_blocked_output_layer_equals_torchs(monkeypatch, bfloat16, tolerance):
    monkeypatch.setattr(cross_entropy, "_BLOCK_SCORES", 1)
    monkeypatch.setattr(layers, "_ONEDNN_WORK", 1)
    inputs = [torch.randn(shape, requires_grad=True) for shape in ((600, 5), (37, 5), (37,))]
    targets = torch.randint(37, (600,))
    with torch.autocast("cpu", torch.bfloat16, enabled=bfloat16):
        ours = cross_entropy.summed_cross_entropy(*inputs, targets) / 600
    plain = torch.nn.functional.cross_entropy(torch.nn.functional.linear(*inputs), targets)
    for found, expected in zip(
        *([each, *torch.autograd.grad(each, inputs)] for each in (ours, plain)), strict=True
    ):
        assert (found - expected).norm() <= tolerance * expected.norm()
    with torch.no_grad():
        np.testing.assert_allclose(
            cross_entropy.summed_cross_entropy(*inputs, targets) / 600, plain, rtol=1e-5
        )


def test_a_tables_column_is_remembered_from_training():
    table = {"line": story(40), "note": [f"some other words {number}" for number in range(40)]}
    model = untrained("words", epochs=1, text="line")[0].fit(table, valid=table)
    assert model.evaluate(table) == model.evaluate(table["line"])
    assert model.predict(table) == model.predict(table["line"])


def test_predictions_in_a_batch_are_each_texts_first_suggestion():
    model, texts = trained("words"), ["the dog says", "", "the cat", "the dog says woof\nthe cat says"]
    table = model.predict_table(texts)
    words, chances = zip(*(model.suggest(text, 1)[0] for text in texts), strict=True)
    assert (
        table.columns[table.require("prediction")].to_list() == list(words) == ["woof", "the", "says", "meow"]
    )
    np.testing.assert_allclose(table.columns[table.require("probability")], chances, atol=1e-5)


@pytest.mark.parametrize("is_shuffled", [True, False])
def test_it_says_when_the_words_come_in_no_order(is_shuffled, caplog):
    text = " ".join(story(1500))
    words = np.random.default_rng(0).permutation(text.split()) if is_shuffled else text.split()
    untrained("words", epochs=1)[0].fit([" ".join(words)])
    assert ("no better than guessing" in caplog.text) == is_shuffled
