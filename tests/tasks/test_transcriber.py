import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tasks.samples import melodies, melody, trained, untrained

import gatewise
from gatewise.errors import InputError
from gatewise.tasks.transcribe.listener import Listener


def test_it_learns_to_write_down_notes_and_their_repeats():
    model = trained("transcriber")
    assert model.evaluate(*melodies(30, seed=1))["wer"] < 0.05
    assert model.predict([(melody("mi mi do re", 22_050), 22_050)]) == ["mi mi do re"]


def test_error_rates_count_edits_over_all_the_references():
    sounds = [(melody("do re"), 8000), (melody("mi"), 8000)]
    assert trained("transcriber").evaluate(sounds, ["do fa re", "me"]) == {"wer": 2 / 4, "cer": 4 / 10}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("transcriber") / "model"
    trained("transcriber").save(path)
    return path


@settings(max_examples=15)
@given(st.sampled_from([8000, 44_100]), st.lists(st.integers(0, 12_000), max_size=8), st.integers(0, 500))
def test_any_blocks_give_the_text_of_the_whole(path, rate, cuts, trimmed):
    samples = melody("re do do mi", rate)[: -1 - trimmed]
    listener = Listener.load(path, rate)
    for _ in range(2):
        partial = [listener.feed(block) for block in np.split(samples, sorted(cuts))]
        whole = listener.finish()
        assert [whole] == trained("transcriber").predict([(samples, rate)])
        assert all(whole.startswith(text) for text in partial)


def test_the_stream_gives_the_networks_scores():
    model = trained("transcriber")
    ((_, batch),) = model.batches([(melody("do re mi"), 8000)], ["do re mi"])
    streamed = gatewise.Stream(model).run(batch.frames.reshape(-1, 1, 120).numpy())
    torch.testing.assert_close(torch.from_numpy(streamed), model.network(batch)[0], rtol=1e-5, atol=1e-5)


def test_rare_words_are_spelt_and_a_bidirectional_model_does_not_stream():
    model = untrained("transcriber", epochs=1, unidirectional=False)[0].fit(*melodies(4))
    assert model.settings.unit == "char"
    with pytest.raises(InputError, match="--unidirectional"):
        model.listener(8000)


def test_a_transcript_longer_than_its_frames_is_named():
    sounds, texts = melodies(3, longest=1)
    with pytest.raises(
        InputError, match="index 2: the transcript needs 11 frames, and its sound has only 10"
    ):
        gatewise.Transcriber().fit(sounds, [*texts[:2], "abcdefghii"])
