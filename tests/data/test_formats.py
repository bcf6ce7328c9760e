"""The readers of `.ts` files, tagged sentences, sound, pairs and running text."""

from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gatewise.data.options import NO_OPTIONS
from gatewise.data.signal.audio import Framer
from gatewise.data.signal.sounds import read_sounds
from gatewise.data.signal.tsfile import read_ts
from gatewise.data.text import corpus
from gatewise.data.text.pairs import read_pairs
from gatewise.data.text.tagging import read_sentences
from gatewise.data.text.tokens import learn_vocabulary, vocabulary_of
from gatewise.errors import InputError

TS = "# about\n@problemName x\n@classLabel true a NA\n@data\n1,2.5,?:4,5:a\n\n-1e1:7:NA\n"


@pytest.mark.parametrize(
    "content",
    [
        TS,
        TS.replace("\n", "\r\n").encode("utf-16"),
        "@TimeStamps TRUE\n@classlabel true a NA\n@DATA\n"
        "(2024-01-01 10:00,1),(1,2.5),(2,?):(0,4),(1,5):a\n(0,-10):(0,7):NA",
    ],
    ids=["plain", "windows", "stamped"],
)
def test_ts_cases_keep_their_lengths_gaps_and_labels(saved, content):
    cases, table = read_ts(saved(content, "a.ts"))
    np.testing.assert_array_equal(cases[0], [[1, 4], [2.5, 5], [np.nan, np.nan]])
    assert (cases[1].tolist(), table.columns[1].to_list()) == ([[-10, 7]], ["a", "NA"])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (":7:", ":", "line 7: 1 channels"),
        (":a\n", "\n", "line 5: a case must end"),
        ("2.5", "x", "line 5: .*'x'"),
        ("@data\n", "", "line 4: expected"),
    ],
)
def test_a_broken_ts_file_names_its_line(saved, old, new, message):
    with pytest.raises(InputError, match=message):
        read_ts(saved(TS.replace(old, new), "a.ts"))


@settings(max_examples=500)
@given(
    st.lists(
        st.tuples(
            st.integers(0, len(TS)),
            st.integers(0, 6),
            st.sampled_from(
                [
                    *(bytes([each]) for each in b"@:,?()\n #e9\0\xff"),
                    b"",
                    b"inf",
                    b"\n@timestamps true\n",
                    b"\n@data\n",
                ]
            ),
        ),
        max_size=4,
    )
)
def test_any_damage_to_a_ts_file_gives_cases_or_one_line(saved, edits):
    content = TS.encode()
    for start, length, insert in edits:
        content = content[:start] + insert + content[start + length :]
    try:
        cases, table = read_ts(saved(content, "a.ts"))
    except InputError as error:
        problem = str(error)
    else:
        assert len(cases) == len(table) > 0
        assert all(
            case.size and case.shape[1] == cases[0].shape[1] and not np.isinf(case).any() for case in cases
        )
        return
    assert "a.ts" in problem
    assert "\n" not in problem


TAGGED = {
    "a.conll": '#\tO\n"\tB-X\n\t\n\nNA\tO\n',
    "b.conll": '\ufeff-DOCSTART- x O\r\n\r\n# sent_id = 1\r\n# x O\r\n"  x  B-X \r\n\r\nNA x O',
    "a.tsv": 'Token\tTag\n#\tO\n"\tB-X\n\nNA\tO\n',
    "a.conllu": "".join(
        f"{line}\t_\t_\t_\t_\t_\t_\n" if line else "\n"
        for line in ["1-2\tx\t_\t_", "1\t#\t_\tO", '2\t"\t_\tB-X', "2.1\ty\t_\t_", "", "1\tNA\t_\tO"]
    ),
    "a.csv": 'Sentence #,Word,Tag\nfirst,#,O\n,"""",B-X\nsecond,NA,O\n',
    "a.jsonl": '{"tokens": ["#", "\\""], "tags": ["O", "B-X"]}\n{"tokens": ["NA"], "tags": ["O"]}',
}


@pytest.mark.parametrize("name", TAGGED)
def test_tagged_sentences_in_each_form(saved, name):
    read = read_sentences(saved(TAGGED[name], name), None, NO_OPTIONS, tagged=True)
    assert (read.tokens, read.tags, read.lengths.tolist()) == (["#", '"', "NA"], ["O", "B-X", "O"], [2, 1])


@pytest.mark.parametrize(
    ("text", "message"),
    [("a\tO\nb\nc\tO\n", "line 2: expected 2 fields"), ("a\nb\n", "has no tags"), ("\n", "no rows")],
)
def test_a_token_without_its_tag_is_named(saved, text, message):
    with pytest.raises(InputError, match=message):
        read_sentences(saved(text, "a.conll"), None, NO_OPTIONS, tagged=True)


@pytest.mark.parametrize(
    "text",
    [
        "word\tphonemes\nNULL\tN AH L\nLULL\tL AH L\n",
        "NULL\tN AH L\nLULL\tL AH L\n",
        "id\tTarget\tSource\n1\tN AH L\tNULL\n2\tL  AH L \tLULL\n",
    ],
)
def test_pairs_with_any_header_or_none(saved, text):
    pairs = read_pairs(saved(text, "a.tsv"), None, NO_OPTIONS, {})
    assert (pairs.sources, pairs.targets) == (["NULL", "LULL"], ["N AH L", "L AH L"])


def tone(frequency, rate):
    return 0.5 * np.sin(2 * np.pi * frequency * np.arange(rate // 2) / rate)


def test_a_tone_lands_in_its_mel_band_at_any_rate_and_in_any_file(tmp_path):
    soundfile.write(tmp_path / "a.flac", np.stack([tone(1000, 44_100)] * 2, axis=1), 44_100)
    sounds = [(tone(1000, 8000), 8000), ((tone(1000, 16_000) * 2**15).astype(np.int16), 16_000), "a.flac"]
    frames, _ = read_sounds(sounds, tmp_path, 8000, str)
    mels = 1127 * np.log1p(np.array([20, 1000, 3680]) / 700)
    assert frames.lengths.tolist() == [50] * 3
    for own in frames.split():
        assert own[25].argmax() == round(41 * (mels[1] - mels[0]) / (mels[2] - mels[0])) - 1
        assert own[25].max() == pytest.approx(frames.values[25].max(), abs=0.01)


@given(st.lists(st.integers(0, 3000), max_size=6), st.sampled_from([8000, 11_025]))
def test_frames_do_not_depend_on_the_blocks(cuts, rate):
    samples, framer = np.random.default_rng(0).normal(size=3000), Framer(rate, 8000)
    frames = [*map(framer.feed, np.split(samples, sorted(cuts))), framer.feed([], last=True)]
    np.testing.assert_allclose(np.concatenate(frames), Framer(rate, 8000).feed(samples, last=True), atol=1e-4)


@pytest.mark.parametrize(
    ("kept", "message"),
    [(0, "cannot use"), (30, "cannot use"), (44, "cut short"), (2000, "cut short"), (None, "no such file")],
)
def test_a_broken_sound_is_named(tmp_path, kept, message):
    soundfile.write(tmp_path / "whole.wav", tone(500, 8000), 8000)
    if kept is not None:
        (tmp_path / "a.wav").write_bytes((tmp_path / "whole.wav").read_bytes()[:kept])
    with pytest.raises(InputError, match=f"line 1: .*{message}"):
        read_sounds(["whole.wav", "a.wav"], tmp_path, None, "line {}".format)


TEXT = "the cat  sat\n\nجلس القط على\tالسجادة\n the end"


@pytest.mark.parametrize(
    ("unit", "expected"),
    [("char", TEXT), ("subword", TEXT), ("word", "the cat sat\n\nجلس القط على السجادة\nthe end\n")],
)
def test_a_text_comes_back_from_its_tokens_however_it_is_cut_into_blocks(saved, monkeypatch, unit, expected):
    vocabulary = vocabulary_of(learn_vocabulary([TEXT], unit))
    path = saved(TEXT.replace("\n", "\r\n").encode("utf-8-sig"), "a.txt")
    whole = corpus.encode_corpus(corpus.read_corpus(path), vocabulary)
    assert vocabulary.decode(whole[1:]) == expected
    monkeypatch.setattr(corpus, "_BLOCK_CHARACTERS", 14)
    np.testing.assert_array_equal(corpus.encode_corpus(corpus.read_corpus(path), vocabulary), whole)


def test_a_token_in_a_table_may_hold_a_space(saved):
    path = saved("sentence,token,tag\n1,to,O\n1,New York,B-LOC\n2,go,O\n", "a.csv")
    read = read_sentences(path, None, NO_OPTIONS, tagged=True)
    assert (read.tokens, read.lengths.tolist()) == (["to", "New York", "go"], [2, 1])


@pytest.mark.parametrize(
    "text",
    [
        "1 5 B-N\n2 cats O\n\n1 # O\n",
        "# a comment\n0\t5\tx\tB-N\n1\tcats\tx\tO\n#\tanother\n0\t#\tx\tO\n",
        "id word tag\n1 5 B-N\n2 cats O\n\n1 # O\n",
        "17 5 B-N\n18 cats O\n\n19 # O\n",
        "7\t5\tB-N\n7\tcats\tO\n8\t#\tO\n",
        "1 1 5 B-N\n1 2 cats O\n2 1 # O\n",
        "5 x B-N\ncats x O\n\n# x O\n",
    ],
)
def test_numbers_of_tokens_and_sentences_are_not_the_words(saved, text):
    read = read_sentences(saved(text, "a.conll"), None, NO_OPTIONS, tagged=True)
    assert (read.tokens, read.tags, read.lengths.tolist()) == (["5", "cats", "#"], ["B-N", "O", "O"], [2, 1])


def heard(sound, folder=Path()):
    return read_sounds([sound], folder, 8000, str)[0].values


LOUD = tone(1000, 8000)


@pytest.mark.parametrize(
    "sound",
    [
        ((LOUD * 2**31).astype(np.int32), 8000),
        ((LOUD * 2**7).round().astype(np.int8), 8000),
        ((LOUD * 2**7 + 2**7).round().astype(np.uint8), 8000),
        ((LOUD * 2**15 + 2**15).astype(np.uint16), 8000),
        (LOUD.astype(np.float16), 8000.0),
        (8000, LOUD.tolist()),
        (torch.tensor(np.stack([LOUD, LOUD])), 8000),
    ],
    ids=range(7),
)
def test_samples_of_any_type_are_heard_at_their_level(sound):
    np.testing.assert_allclose(heard(sound)[5:-5].max(1), heard((LOUD, 8000))[5:-5].max(1), atol=0.02)


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        ((LOUD * 2**15).astype(int).tolist(), "do not say how loud"),
        ((LOUD * 2**23).astype(np.int32), "use little of the range of int32"),
        ((LOUD * 2**11 + 2**11).astype(np.uint16), "not centred"),
        (LOUD * 2**7, "floats that reach 64"),
        (np.stack([LOUD, -0.8 * LOUD], 1), "channels cancel"),
        (np.stack([LOUD, LOUD, -LOUD, -LOUD], 1), "channels cancel"),
    ],
    ids=range(6),
)
def test_samples_that_would_be_misheard_are_refused(samples, message):
    with pytest.raises(InputError, match=message):
        heard((samples, 8000))


def test_unrelated_or_silent_channels_do_not_cancel():
    noise = np.random.default_rng(0).normal(0, 0.1, (4000, 6))
    for samples in (noise, np.stack([LOUD, 0 * LOUD], 1), np.zeros((4000, 2), np.int32)):
        assert len(heard((samples, 8000))) == 50


@pytest.mark.parametrize("subtype", ["GSM610", "IMA_ADPCM", "MS_ADPCM", "G721_32", "NMS_ADPCM_32", "ULAW"])
def test_compressed_wav_files_open(tmp_path, subtype):
    soundfile.write(tmp_path / "a.wav", LOUD, 8000, subtype)
    assert heard("a.wav", tmp_path)[25].argmax() == heard((LOUD, 8000))[25].argmax()


@pytest.mark.parametrize("size", [0, 2_000_000_000, 0x7FFFF000, 0xFFFFFFFF])
def test_a_wav_file_that_was_written_to_a_pipe_opens(tmp_path, size):
    soundfile.write(tmp_path / "a.wav", LOUD, 8000)
    content, declared = (tmp_path / "a.wav").read_bytes(), size.to_bytes(4, "little")
    (tmp_path / "b.wav").write_bytes(content[:4] + declared + content[8:40] + declared + content[44:])
    np.testing.assert_array_equal(heard("b.wav", tmp_path), heard("a.wav", tmp_path))
