"""Files of lines for a tagger: CoNLL-U, a token and its tag on each line, or a sentence on each."""

import re
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby, islice, pairwise

from gatewise.data.io.files import TextFile, suffix_of
from gatewise.data.options import ReadOptions
from gatewise.data.table.columns import counted, say_read
from gatewise.data.table.table import Table, listing, name_key
from gatewise.data.text.sentences import SentenceBuilder, Sentences, Tagged, tokens_of
from gatewise.errors import InputError

TOKEN_NAMES = ({"token", "tokens", "word", "words", "form", "الكلمة"}, {"text"})
TAG_NAMES = ({"tag", "tags", "label", "labels", "nertags", "ner", "الوسم"}, {"upos", "pos", "postags"})
_CONLLU_COLUMNS = ("id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
_WORD_ID = re.compile(r"\d+([-.]\d+)?")
_COLUMN_SUFFIXES = (".conll", ".conllu", ".conllx", ".iob", ".iob2", ".bio", ".bmes", ".ner", ".pos")
_SAMPLE_LINES = 5000


@dataclass(frozen=True)
class _Columns:
    """How the lines of a file are laid out. Fields count from 0."""

    separator: str
    width: int
    names: tuple[str, ...] = ()
    token: int = 0
    #: The field that numbers each sentence's tokens, or the sentences themselves.
    counter: int | None = None
    sentence: int | None = None

    @property
    def is_conllu(self) -> bool:
        return self.names == _CONLLU_COLUMNS

    def fields(self, line: str) -> list[str]:
        fields = line.rstrip(" \t\n").split(self.separator)
        if self.separator == " ":
            return list(filter(None, fields))
        return [field.strip(" ") for field in fields] if " " in line else fields

    def is_comment(self, line: str, fields: list[str]) -> bool:
        is_set_off = line.startswith(("# ", "#\t")) and (len(fields) != self.width or " = " in line)
        return line.startswith("#") and (self.token > 0 or is_set_off)


def read_conll(file: TextFile, options: ReadOptions, tagged: bool, known_tags: Collection[str]) -> Sentences:
    """`known_tags` are a model's. They show which field, if any, may be overwritten."""
    sample = list(islice(file.lines(), _SAMPLE_LINES))
    layout, rows = _layout(sample, file.source, options)
    source = Table([], [], file.source, range(0), "line", remarks=file.remarks, options=options)
    builder = SentenceBuilder(tagged)
    if not tagged and _holds_sentences(sample, layout, rows, file.source, known_tags):
        for position, line in enumerate(file.lines(), 1):
            if tokens := tokens_of(line):
                builder.add(tokens, (), [position] * len(tokens))
        sentences = builder.finish(source)
        say_read(source, f"{counted(len(sentences.lengths), 'sentence')}, one on each line", {})
        return sentences

    has_tags = layout.width > layout.token + 1
    if tagged and rows and not has_tags:
        raise InputError(f"{file.source} has no tags; put a tab and the tag after each token")
    field = _tag_field(options, layout, file.source) if has_tags else layout.width
    for sentence in _sentences(file, layout):
        tokens, tags = (
            [fields[own] for _, fields in sentence] for own in (layout.token, field if tagged else 0)
        )
        builder.add(tokens, tags, [position for position, _ in sentence])
    sentences = builder.finish(source)
    if tagged and sentences.table.columns[2].unique().to_list() == ["_"]:
        raise InputError(f"{file.source} has only _ in the column of tags; name another with --target")
    if not (tagged or layout.is_conllu or (has_tags and _are_tags([row[field] for row in rows], known_tags))):
        field = layout.width

    def shown(own: int) -> str:
        return repr(layout.names[own]) if own < len(layout.names) else f"field {own + 1}"

    contents = f"{counted(len(sentences.lengths), 'sentence')}, {counted(len(sentences.table), 'token')}"
    say_read(source, f"{contents}; token: {shown(layout.token)}; tag: {shown(field)}", {})
    return replace(sentences, retagged=partial(_retagged, file, layout, field))


def _layout(sample: list[str], source: str, options: ReadOptions) -> tuple[_Columns, list[list[str]]]:
    """From the first lines; and the fields of those of them that hold a token."""
    filled = [line for line in sample if line.strip() and not line.startswith("-DOCSTART-")]
    filled = [line for line in filled if not line.startswith(("# ", "#\t"))] or filled
    plain = [line for line in filled if not line.startswith("#")] or filled
    layout = _Columns(
        "\t" if 2 * sum("\t" in line.strip() for line in plain) >= max(1, len(plain)) else " ", 1
    )
    widths = Counter(len(layout.fields(line)) for line in plain)
    layout = replace(layout, width=max(widths, key=widths.__getitem__, default=1))
    rows = [fields for fields in map(layout.fields, filled) if len(fields) == layout.width]
    if suffix_of(source) == ".conllu" or (
        layout.width == 10 and all(_WORD_ID.fullmatch(row[0]) for row in rows)
    ):
        layout = replace(layout, width=10, names=_CONLLU_COLUMNS, token=1)
        rows = [row for row in rows if len(row) == 10]
    elif rows and options.header != "no" and (options.header == "yes" or _is_header(rows[0])):
        names, rows = tuple(map(name_key, rows[0])), rows[1:]
        token = next((place for place, name in enumerate(names) if name in TOKEN_NAMES[0]), 0)
        layout = replace(layout, names=names, token=token)
    if not layout.is_conllu:
        layout = _with_numbering(layout, rows)
    if options.text is not None:
        layout = replace(layout, token=_field(options.text, layout, 1, source, "tokens"))
    return layout, rows


def _is_header(fields: list[str]) -> bool:
    keys = list(map(name_key, fields))
    return not TOKEN_NAMES[0].isdisjoint(keys[:-1]) and keys[-1] in set().union(*TAG_NAMES)


def _with_numbering(layout: _Columns, rows: list[list[str]]) -> _Columns:
    """The tokens come after the fields that number them or their sentences."""
    for field in range(layout.width - 1):
        cells = [row[field] for row in rows if not row[field].startswith("#")]
        numbers = [int(cell) for cell in cells if cell.isdecimal() and len(cell) < 19]
        if not numbers or not all(map(_WORD_ID.fullmatch, cells)):
            break
        steps = list(pairwise(numbers))
        if (
            numbers[0] <= 1
            and all(after == before + 1 or after == numbers[0] for before, after in steps)
            and (not steps or len(set(numbers)) > 1)
        ):
            layout = replace(layout, counter=field)
        elif field + 2 < layout.width and all(after >= before for before, after in steps):
            is_running = all(after > before for before, after in steps)
            layout = layout if is_running else replace(layout, sentence=field)
        else:
            break
        layout = replace(layout, token=max(layout.token, field + 1))
    return layout


def _are_tags(cells: list[str], known_tags: Collection[str]) -> bool:
    """Mostly a model's own tags, or one placeholder throughout."""
    is_placeholder = len(set(cells)) == 1 and cells[0] in ("_", "-", "?", "X", "O")
    return is_placeholder or 2 * sum(cell in known_tags for cell in cells) > len(cells)


def _holds_sentences(
    sample: list[str], layout: _Columns, rows: list[list[str]], source: str, known_tags: Collection[str]
) -> bool:
    """Lines with spaces are sentences, unless something shows them to be columns."""
    lines = [line for line in sample if line.strip()]
    if layout.separator == "\t" or layout.names or not any(" " in line.strip() for line in lines):
        return False
    is_regular = len(rows) >= sum(not line.startswith(("# ", "-DOCSTART-")) for line in lines)
    if layout.width > 1 and any(
        _are_tags(list(cells), known_tags) for cells in list(zip(*rows, strict=True))[1:]
    ):
        return False
    if suffix_of(source) in _COLUMN_SUFFIXES or lines[0].startswith("-DOCSTART-"):
        return not is_regular
    runs = [
        len(list(run)) for is_filled, run in groupby(sample, lambda line: bool(line.strip())) if is_filled
    ]
    is_numbered = layout.counter is not None and len(rows) > 1 and layout.width == layout.token + 1
    has_blocks = len(runs) > 1 and len(rows) >= max(8, 3 * len(runs))
    return not (
        is_regular and (is_numbered or has_blocks or (layout.width == 1 and len(rows) > len(lines) / 2))
    )


def _sentences(file: TextFile, layout: _Columns) -> Iterator[list[tuple[int, list[str]]]]:
    """Each as the positions and fields of its lines."""
    sentence: list[tuple[int, list[str]]] = []
    awaits_header = bool(layout.names) and not layout.is_conllu
    for position, line in enumerate(file.lines(), 1):
        fields = [] if line.isspace() else layout.fields(line)
        is_break = not fields or fields[0] == "-DOCSTART-"
        if not is_break:
            if layout.is_comment(line, fields):
                continue
            if len(fields) != layout.width or (layout.is_conllu and not _WORD_ID.fullmatch(fields[0])):
                raise InputError(
                    f"{file.source}, line {position}: expected {layout.width} fields, "
                    f"and found {listing(fields)}"
                )
            # Ranges and empty nodes, such as 3-4 and 5.1, carry no tags of their own.
            counter = 0 if layout.is_conllu else layout.counter
            if awaits_header or (counter is not None and not fields[counter].isdecimal()):
                awaits_header = False
                continue
        if sentence and (is_break or _starts_again(layout, sentence[0][1], fields)):
            yield sentence
            sentence = []
        sentence += [] if is_break else [(position, fields)]
    if sentence:
        yield sentence


def _starts_again(layout: _Columns, first: list[str], fields: list[str]) -> bool:
    """Where the lines are numbered, no empty line need stand between sentences."""
    if layout.sentence is not None:
        return fields[layout.sentence] != first[layout.sentence]
    return layout.counter is not None and fields[layout.counter] == first[layout.counter]


def _tag_field(options: ReadOptions, layout: _Columns, source: str) -> int:
    target = options.settled("target")
    if target is None or (not layout.names and not target.isdecimal() and layout.width == layout.token + 2):
        return _CONLLU_COLUMNS.index("upos") if layout.is_conllu else layout.width - 1
    field = _field(target, layout, 2, source, "tags")
    if field == layout.token:
        raise InputError(
            f"field {field + 1} of {source} holds the tokens; name that of the tags with --target"
        )
    return field


def _field(name: str, layout: _Columns, lowest: int, source: str, role: str) -> int:
    if name_key(name) in layout.names:
        return layout.names.index(name_key(name))
    if name.isdecimal() and lowest <= int(name) <= layout.width:
        return int(name) - 1
    raise InputError(
        f"{source} has no column {name!r} of {role}; give a number from {lowest} to {layout.width}"
        + f" or one of {listing(layout.names, 10)}" * bool(layout.names)
    )


def _retagged(file: TextFile, layout: _Columns, field: int, tagged: Tagged) -> Iterator[str]:
    lines, separator = enumerate(file.lines(), 1), layout.separator if layout.width > 1 else "\t"
    for sentences, tags in tagged:
        written = []
        for position, tag in zip(sentences.table.positions.tolist(), tags, strict=True):  # type: ignore[union-attr]
            for number, line in lines:
                if number == position:
                    fields = layout.fields(line)
                    fields[field : field + 1] = [tag]
                    written.append(separator.join(fields) + "\n" * line.endswith("\n"))
                    break
                written.append(line)
        yield "".join(written)
    yield "".join(line for _, line in lines)
