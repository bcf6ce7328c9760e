from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from seqeval import metrics
from tasks.reviews import reviews
from tasks.samples import sentences, trained, untrained

import gatewise
from gatewise.errors import InputError
from gatewise.tasks.tag import spans

TAGS = ["B-A", "B-B", "I-A", "I-B", "O"]


def test_new_names_are_tagged_by_their_context_and_spelling():
    model, (tokens, tags) = trained("tagger"), sentences(50, seed=1)
    assert model.evaluate(tokens, tags) == {"accuracy": 1.0, "entity_f1": 1.0}
    assert model.predict(["we visited Gaff Bead today", []]) == [["O", "O", "B-LOC", "I-LOC", "O"], []]


def test_predictions_come_back_in_the_inputs_own_form(tmp_path):
    def conllu(*tags):
        words = [
            f"{n}\t{word}\t_\t{tag}" + "\t_" * 6
            for n, (word, tag) in enumerate(zip(["we", "met", "Abe"], tags, strict=True), 1)
        ]
        return "\n".join(["# text = we met Abe", "1-2\twemet" + "\t_" * 8, *words, "", ""])

    forms = {
        "a.conllu": (conllu("_", "_", "X"), conllu("O", "O", "B-PER")),
        "a.conll": (
            "-DOCSTART- x O\n\nwe p X\nmet v X\nAbe n X\n",
            "-DOCSTART- x O\n\nwe p O\nmet v O\nAbe n B-PER\n",
        ),
        "b.conll": ("we\nmet\nAbe\n", "we\tO\nmet\tO\nAbe\tB-PER\n"),
        "a.txt": ("we met Abe\n", "we\tO\nmet\tO\nAbe\tB-PER\n\n"),
    }
    for name, (text, expected) in forms.items():
        (tmp_path / name).write_text(text)
        assert trained("tagger").predict_bytes(tmp_path / name).decode() == expected
    assert (
        trained("tagger").predict_bytes(tmp_path / "a.conll", tmp_path / "a.csv").split()[-1]
        == b"1,Abe,B-PER"
    )


def test_an_unseen_tag_counts_as_wrong(caplog):
    assert trained("tagger").evaluate([[("we", "O"), ("met", "VERB")]])["accuracy"] == 0.5
    assert "never saw the tag 'VERB'" in caplog.text


@given(st.integers(0, 1000), st.lists(st.integers(0, 4), min_size=1, max_size=4))
def test_decoding_finds_the_best_valid_sequence(seed, lengths):
    scores = np.random.default_rng(seed).normal(size=(4, len(lengths), len(TAGS)))
    paths = spans.best_valid_paths(scores, np.array(lengths), spans.allowed_transitions(TAGS, "BIO"))

    def is_valid(path):
        tags = [TAGS[tag] for tag in path]
        return all(
            tag[0] != "I" or before[1:] == tag[1:] for before, tag in zip(["O", *tags], tags, strict=False)
        )

    for row, length in enumerate(lengths):
        valid = filter(is_valid, product(range(len(TAGS)), repeat=length))
        assert tuple(paths[:length, row]) == max(
            valid, key=lambda path: scores[range(length), row, list(path)].sum()
        )


@pytest.mark.parametrize(
    ("tags", "scheme", "forbidden"),
    [
        ("B-A I-A O", "BIO", ["O I-A"]),
        ("I-A B-A O I-A", "IOB1", ["O B-A"]),
        ("B-A I-A E-A O S-A", "BIOES", ["B-A O", "I-A S-A", "O E-A", "E-A I-A"]),
        ("B-A L-A U-A", "BIOES", ["B-A U-A"]),
        ("B NOUN", None, []),
    ],
)
def test_the_scheme_follows_from_the_tags(tags, scheme, forbidden):
    sequence = tags.split()
    assert spans.find_scheme([sequence]) == scheme
    if scheme:
        allowed = spans.allowed_transitions(sequence, scheme)
        assert allowed[range(-1, len(sequence)), range(len(sequence) + 1)].all()
        assert not any(allowed[tuple(map(sequence.index, pair.split()))] for pair in forbidden)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.UndefinedMetricWarning")
@given(st.lists(st.lists(st.tuples(*[st.sampled_from([*TAGS, "E-A", "S-B"])] * 2), min_size=1), min_size=1))
def test_entity_f1_equals_seqevals(pairs):
    truth, predicted = ([[pair[side] for pair in sentence] for sentence in pairs] for side in (0, 1))
    assert spans.entity_f1(truth, predicted) == pytest.approx(metrics.f1_score(truth, predicted))


def write_vectors(path, groups):
    lines = [
        f"{word} {' '.join(map(str, row))}"
        for row, words in zip(np.eye(len(groups)), groups, strict=True)
        for word in words
    ]
    path.write_text("\n".join([f"{len(lines)} {len(groups)}", *lines]), encoding="utf-8")
    return path


def test_pretrained_vectors_give_unseen_words_their_meaning_and_stay_in_the_file(tmp_path):
    rng = np.random.default_rng(0)
    groups = [["".join(rng.choice(list("abcdefgh"), 6)) for _ in range(200)] for _ in range(2)]
    vectors = write_vectors(tmp_path / "vectors.vec", groups)
    seen, unseen = (
        [[(word, str(tag))] for tag, words in enumerate(groups) for word in words[part]]
        for part in (slice(190), slice(190, 200))
    )
    untrained("tagger", vectors=vectors)[0].fit(seen).save(tmp_path / "tagger")
    texts, labels = zip(*(pair for (pair,) in seen), strict=True)
    untrained("text", vectors=vectors, epochs=8)[0].fit(texts, labels).save(tmp_path / "classifier")
    vectors.unlink()
    assert gatewise.load(tmp_path / "tagger").evaluate(unseen)["accuracy"] == 1.0
    assert (
        gatewise.load(tmp_path / "classifier").evaluate(*zip(*(pair for (pair,) in unseen), strict=True))[
            "accuracy"
        ]
        == 1.0
    )


@pytest.mark.parametrize(
    ("text", "message"), [("soup 1 2\nfood 1\n", "line 2: expected a word and 2"), ("x 1 2\n", "for none of")]
)
def test_unsuitable_vectors_are_named(tmp_path, text, message):
    (tmp_path / "vectors.txt").write_text(text)
    with pytest.raises(InputError, match=message):
        gatewise.Classifier(vectors=tmp_path / "vectors.txt").fit(*reviews(20))


@pytest.mark.parametrize("name", ["a.txt", "a.text", "a"])
@pytest.mark.parametrize(
    "text",
    [
        "we met Abe\n\n",
        "we met Abe\n\nwe visited Gaff",
        "#tbt @abe today\n# we met\n",
        "1 apple\n",
        "we met Abe\nwe\tvisited Gaff today\nyes\n",
        "we met Abe\n" * 20,
    ],
)
def test_every_word_of_a_text_is_kept_and_tagged(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    lines = [
        line.split("\t")
        for line in trained("tagger").predict_bytes(tmp_path / name).decode().splitlines()
        if line
    ]
    assert [word for word, _ in lines] == text.split()
    assert {tag for _, tag in lines} <= set(trained("tagger").tags)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1 we\n2 met\n3 Abe\n", "1 we O\n2 met O\n3 Abe B-PER\n"),
        ("we\tPRON\nmet\tVERB\nAbe\tPROPN", "we\tPRON\tO\nmet\tVERB\tO\nAbe\tPROPN\tB-PER"),
        ("we O\nmet O\nAbe O\n\n", "we O\nmet O\nAbe B-PER\n\n"),
    ],
)
@pytest.mark.parametrize("name", ["a.txt", "a.conll"])
def test_a_tag_takes_the_place_of_nothing_but_a_tag(tmp_path, name, text, expected):
    (tmp_path / name).write_text(text)
    assert trained("tagger").predict_bytes(tmp_path / name).decode() == expected


def test_bmes_tags_are_spans_and_plain_letters_are_not():
    tags = ["B-A", "M-A", "M-A", "E-A", "O", "S-B", "B-B", "E-B"]
    assert spans.entities(tags) == [(0, 4, "A"), (5, 6, "B"), (6, 8, "B")]
    assert [spans.find_scheme([own]) for own in (tags, "BMES", "BM", "SML")] == ["BIOES", "BIOES", None, None]


@pytest.mark.parametrize(
    ("tokens", "tags", "message"),
    [
        (np.ones((4, 5, 3)), np.ones((4, 5), int), "a token is a text, not an array"),
        (np.ones((4, 5, 2)), np.ones((4, 5), int), "a token is a text, not an array"),
        (np.full((4, 5), 0.5), np.ones((4, 5), int), "a token is a text, not the number 0.5"),
        ([["a", "b"]], np.eye(2)[None], "a tag is a text, not an array"),
    ],
)
def test_arrays_of_measurements_are_not_turned_into_words(tokens, tags, message):
    with pytest.raises(InputError, match=message):
        gatewise.Tagger().fit(tokens, tags)


def test_probabilities_are_not_held_down_by_label_smoothing():
    table = trained("tagger").results(*sentences(40, seed=5)).table()
    assert table.columns[table.require("probability")].median() > 0.96
