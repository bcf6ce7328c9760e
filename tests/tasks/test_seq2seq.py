import copy
import math
from itertools import product

import numpy as np
import pytest
import sacrebleu
import torch
from tasks.samples import DIGITS, spellings, trained, untrained

from gatewise.errors import InputError
from gatewise.tasks.inference.recording import record
from gatewise.tasks.seq2seq.decoding import beam_search
from gatewise.tasks.seq2seq.features import Memory, PairBatch


def test_it_learns_with_the_unit_that_suits_each_column():
    model, (sources, targets) = trained("seq2seq"), spellings(60, seed=1)
    assert (model.settings.source_unit, model.settings.unit) == ("char", "word")
    assert model.evaluate(sources, targets)["sequence_error"] < 0.1
    assert model.predict(sources[:8]) == [model.predict([source])[0] for source in sources[:8]]
    assert model.predict([]) == []


def test_any_reference_is_right_and_the_nearest_counts_for_tokens():
    model = trained("seq2seq")
    assert model.predict(["12", "30"]) == ["one two", "three zero"]
    sources, targets = ["12", "30", "12", "30"], ["twelve", "three nought nought", "one  two", "three nought"]
    bleu = sacrebleu.corpus_bleu(["one two", "three zero"], [targets[:2], targets[2:]]).score
    assert model.evaluate(sources, targets) == {"sequence_error": 0.5, "token_error": 0.25, "bleu": bleu}


def test_a_wide_beam_finds_the_likeliest_output_of_all():
    model, data = untrained("seq2seq", epochs=1)
    network = model.fit(*data).network
    ((_, batch),) = model.batches(["012", "3", "21"], ["zero"] * 3)
    outputs = [(*tokens, 0) for length in range(4) for tokens in product(range(2, 6), repeat=length)]
    padded = torch.tensor([output + (0,) * (4 - len(output)) for output in outputs]).T
    lengths = torch.tensor(list(map(len, outputs)))
    with torch.no_grad():
        # A shorter output would always win, were ending not made costly.
        network.output.bias[0] -= 3
        runner = record(network)
        memory = Memory(*runner("encode", batch.sources.numpy(), batch.source_lengths.numpy()))
        tokens, scores = beam_search(runner, memory, 64, np.array([3, 3, 3]))
        for row in range(3):
            sources = batch.sources[:, row, None].expand(-1, len(outputs))
            forced = network(
                PairBatch(sources, batch.source_lengths[row].expand(len(outputs)), padded, lengths)
            )
            each = forced.log_softmax(2).gather(2, padded[..., None])[..., 0] * (
                torch.arange(4)[:, None] < lengths
            )
            assert tokens[row].tolist() == padded[:, each.sum(0).argmax()].tolist()
            assert scores[row].item() == pytest.approx(each.sum(0).max().item(), abs=1e-5)


def test_attention_sums_to_one_over_each_source_and_skips_its_padding():
    ((_, batch),) = trained("seq2seq").batches(["0123", "3"], ["zero one two three", "three"])
    weights = trained("seq2seq").network.alignment(batch)
    torch.testing.assert_close(weights.sum(2), torch.ones(2, 5))
    assert not weights[1, :, 2:].any()


def test_one_vector_is_spelt_out():
    rng = np.random.default_rng(0)
    numbers = rng.integers(4, size=200)
    vectors, names = np.eye(4)[numbers] + 0.1 * rng.normal(size=(200, 4)), [DIGITS[n] for n in numbers]
    model = untrained("seq2seq", epochs=10)[0].fit(vectors, names)
    assert (model.settings.unit, model.predict(np.eye(4))) == ("char", DIGITS)
    with pytest.raises(InputError, match="has 3 features"):
        model.predict(np.eye(3))


def test_an_empty_or_unknown_source_gets_an_answer_and_a_huge_one_is_refused(caplog):
    assert len(trained("seq2seq").predict(["", "9"])) == 2
    assert "index 1: a token is not in the vocabulary" in caplog.text
    with pytest.raises(InputError, match="index 0: past the limit of 1,000 tokens"):
        trained("seq2seq").predict(["1" * 1_000_000])


@pytest.mark.parametrize("is_shuffled", [True, False])
def test_it_says_when_the_targets_have_nothing_to_do_with_the_sources(is_shuffled, caplog):
    valid = spellings(60, seed=1)[0], spellings(60, seed=1 + is_shuffled)[1]
    untrained("seq2seq", epochs=1)[0].fit(
        *valid, valid=valid, start_from=trained("seq2seq"), learning_rate=1e-9
    )
    assert ("no better than guessing" in caplog.text) == is_shuffled


@pytest.mark.parametrize("sources", [["0123", "3", "21"], ["", "", ""]])
def test_fused_attention_has_the_plain_ones_loss_and_gradients(sources, monkeypatch):
    ((_, batch),) = trained("seq2seq").batches(sources, ["zero one two three", "three", "two one"])
    network, found = copy.deepcopy(trained("seq2seq").network).train(), []
    for fewest in (0, math.inf):
        monkeypatch.setattr("gatewise.tasks.seq2seq.network._FEWEST_FUSED", fewest)
        loss = network.loss(batch).total
        found.append([loss, *torch.autograd.grad(loss, list(network.parameters()))])
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-5)
