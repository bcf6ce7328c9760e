import csv
import io
import json
import os
import threading

import numpy as np
import polars as pl
import pytest
import xlsxwriter
from hypothesis import given, settings
from hypothesis import strategies as st

from gatewise.data.io import files
from gatewise.data.io.writing import table_chunks
from gatewise.data.options import NO_OPTIONS, ReadOptions
from gatewise.data.reading import read_table
from gatewise.data.table.labels import read_labels
from gatewise.data.table.numbers import read_numbers, with_numbers_as_data
from gatewise.data.text.texts import read_answered_texts, read_texts
from gatewise.errors import InputError

ROWS = [
    ("Great food, friendly staff", "good"),
    ('She said "never again"', "bad"),
    ("NA", "NA"),
    ("two\nlines; one cell", "good"),
    ("007", "007"),
]
ARABIC = [("الطعام لذيذ جدا والخدمة ممتازة", "جيد"), ("المكان سيء، لا أنصح به أبدا", "سيء")] * 2


def delimited(rows=ROWS, header=("text", "label"), **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows([header, *rows] if header else rows)
    return text.getvalue()


def pairs(data, **chosen):
    texts, (column,) = read_answered_texts(data, ReadOptions(**chosen))
    labels = read_labels(texts.table, column)
    return [(text, labels[row]) for row, text in enumerate(texts.to_list())]


def workbook(**sheets):
    content = io.BytesIO()
    with xlsxwriter.Workbook(content) as book:
        for name, rows in sheets.items():
            sheet = book.add_worksheet(name)
            for number, row in enumerate(rows):
                sheet.write_row(number + 1, 2, row)
    return content.getvalue()


SAME_AS_CLEAN = {
    "clean.csv": delimited(),
    "old-mac.csv": delimited(lineterminator="\r", quoting=csv.QUOTE_ALL),
    "semicolons.csv": delimited(delimiter=";"),
    "tabs.CSV": delimited(delimiter="\t"),
    "commas.tsv": delimited(),
    "declared.csv": "sep=|\n" + delimited(delimiter="|"),
    "bom.csv": delimited().encode("utf-8-sig"),
    "excel-unicode.txt": delimited(delimiter="\t").encode("utf-16"),
    "header-case.csv": delimited(header=(" TEXT", "Label ")),
    "other-names.csv": delimited(header=("Review", "Sentiment")),
    "unknown-names.csv": delimited([(label, text) for text, label in ROWS], ("verdict", "comment")),
    "no-header.csv": delimited(header=None),
    "title.csv": "Survey of 2024\n\n" + delimited(),
    "padded-title.csv": "Survey;\n;\n" + delimited(delimiter=";"),
    "empty-rows.csv": delimited([(), *ROWS[:2], ("", ""), (" ",), *ROWS[2:], ()]),
    "empty-column.csv": delimited([(*row, "") for row in ROWS], ("text", "label", "")),
    "pandas-index.csv": delimited([(n, *row) for n, row in enumerate(ROWS)], ("", "text", "verdict")),
    "lines.jsonl": "\n\n".join(json.dumps({"label": label, "text": text}) for text, label in ROWS),
    "key-case.jsonl": "\r\n".join(
        json.dumps({"Text" if b == "bad" else "text": a, "label": b}) for a, b in ROWS
    ),
    "array.json": json.dumps([{"text": text, "label": label} for text, label in ROWS], indent=1),
    "book.xlsx": workbook(notes=[("Read me",)], data=[("Survey",), (), ("text", "label"), *ROWS]),
}


@pytest.mark.parametrize("name", SAME_AS_CLEAN)
def test_files_as_people_save_them(saved, name):
    assert pairs(saved(SAME_AS_CLEAN[name], name)) == ROWS


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1256"])
def test_arabic_encodings(saved, encoding):
    assert pairs(saved(delimited(ARABIC).encode(encoding))) == ARABIC


def test_utf8_that_first_shows_late_in_a_large_file(saved):
    rows = [("plain words " * 100, "a")] * 300 + [("café", "b")]
    assert pairs(saved(delimited(rows)))[-1] == ("café", "b")


def test_stray_quotes_in_a_tsv_swallow_no_rows(saved):
    rows = [('"opens here', "a"), ("plain", "b"), ('a screen of 15"', "a"), ('"quoted" word', "b")]
    assert pairs(saved("text\tlabel\n" + "".join(f"{a}\t{b}\n" for a, b in rows), "data.tsv")) == rows


@settings(max_examples=150, derandomize=True, deadline=None)
@given(
    texts=st.lists(st.text('ab ,;|\t"\n', max_size=12).map("x{}y".format), min_size=1, max_size=6),
    delimiter=st.sampled_from(",;\t|"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_whatever_the_csv_module_writes_is_read_back(tmp_path_factory, texts, delimiter, quoting):
    rows = [(text, f"class{number % 2}") for number, text in enumerate(texts)]
    path = tmp_path_factory.mktemp("tables") / "data.csv"
    path.write_bytes(delimited(rows, delimiter=delimiter, quoting=quoting).encode())
    lines = path.read_text().splitlines()
    if len(lines) > len(rows) + 1 and delimiter == "\t" and all(line.count("\t") == 1 for line in lines):
        # These bytes are also a TSV without quoting, with more rows.
        with pytest.raises(InputError, match="cannot tell whether this quote"):
            pairs(path)
    else:
        assert pairs(path) == rows


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "", "is empty"),
        ("a.csv", "text,label\n", "no rows"),
        ("a.csv", 'text,label\n"two\nlines",a\nno label,\n', "line 4: no label"),
        ("a.csv", "text,label\nfine,#N/A\n", "line 2: no label"),
        ("a.csv", "text,label\nok,a\nwell, not quoted,b\nok,a\n", "line 3: 3 cells under a header of 2"),
        ("a.csv", 'text,label\nok,a\n"never closed,b\nok,a\n', "line 3: a quote opens"),
        ("a.csv", "text,label\nok,a\ntext,label\nok,b\n", "line 3: repeats the header"),
        ("a.csv", "text,text,label\na,b,c\n", "--text"),
        ("a.csv", "text,stars,city\nfine food,5,Oslo\n", "holds the label.*--target"),
        ("a.csv", "title,summary,label\na b,c d,x\ne f,g h,y\n", "holds the text.*--text"),
        ("a.csv", bytes(range(256)) * 4, "is not text"),
        ("a.jsonl", '{"text": "a", "label": "b"}\n{"text": \n', "line 2: not valid JSON"),
        ("a.jsonl", '{"text": "a", "label": ["b", "c"]}\n', "line 1: the label is a list"),
        ("a.jsonl", '"just text"\n', "line 1: expected an object"),
        ("a.xlsx", b"not a workbook", "not a readable workbook"),
        ("a.xlsx", workbook(train=ROWS, test=ROWS), "sheets 'train', 'test'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "bytes",
)
def test_bad_files_name_their_cause(saved, name, content, message):
    with pytest.raises(InputError, match=message):
        pairs(saved(content, name))


def test_options_name_the_columns(saved):
    path = saved("text,label,title,Star Rating\na,b,c,5\n")
    assert pairs(path, text="title", target="star_rating") == [("c", "5")]
    with pytest.raises(InputError, match="no column 'stars'; its columns are 'text', 'label'"):
        pairs(path, target="stars")


def test_a_file_past_the_limit_is_refused(saved, monkeypatch):
    monkeypatch.setattr(files, "MAX_FILE_BYTES", 10)
    with pytest.raises(InputError, match="larger than the limit"):
        pairs(saved(delimited()))


def test_frames_dicts_and_records_keep_the_type_of_their_labels():
    columns = {"text": ["a", None], "label": np.array([1, 0])}
    frame = pl.DataFrame(columns)
    assert pairs(columns) == pairs(frame) == pairs(frame.to_dicts()) == [("a", 1), ("", 0)]
    with pytest.raises(InputError, match="index 1: no label"):
        pairs({"text": ["a", "b"], "label": [1.0, float("nan")]})
    with pytest.raises(InputError, match="text has 2, label has 1"):
        pairs({"text": ["a", "b"], "label": ["x"]})


@pytest.mark.parametrize(
    ("name", "content", "texts"),
    [
        ("a.csv", "text\nwell, fine\nso, so\n", ["well, fine", "so, so"]),
        ("a.csv", 'text\n"well, fine"\n\nlast\n""\n\n', ["well, fine", "", "last", ""]),
        ("a.csv", "My survey\n\ntext\none\ntwo\n", ["one", "two"]),
        ("a.csv", ",text\n0,one\n1,\n", ["one", ""]),
        ("a.csv", "id,Review\n7,one\n", ["one"]),
        ("a.csv", "text\n", []),
        ("a.txt", 'well, fine\n"so, so\n', ["well, fine", '"so, so']),
    ],
)
def test_rows_to_predict(saved, name, content, texts):
    assert read_texts(saved(content, name), NO_OPTIONS, "text").to_list() == texts


def test_a_first_row_that_may_be_data_is_not_taken_for_a_header(saved):
    with pytest.raises(InputError, match="--header no"):
        read_texts(saved("lovely food\nawful place\n"), NO_OPTIONS, "text")


@pytest.mark.parametrize(
    "rows",
    [ARABIC * 50, [("a plain and pleasant review of the evening", "good")] * 99 + [("naïve", "bad")]],
    ids=["arabic", "english"],
)
@pytest.mark.parametrize("line", [2, 60, 101])
def test_one_stray_byte_names_its_line_and_garbles_nothing(saved, rows, line):
    lines = delimited(rows).encode().splitlines(keepends=True)
    lines.insert(line - 1, b"caf\xe9 ouvert,good\r\n")
    with pytest.raises(InputError, match=f"line {line}: the byte 0xe9 is not UTF-8.*--encoding"):
        pairs(saved(b"".join(lines)))


def test_an_encoding_that_is_in_doubt_is_the_users_to_name(saved):
    path = saved("text;label\nGröße 5°;a\n".encode("cp1252") + b"1;2\n" * 50)
    with pytest.raises(InputError, match=r"line 2: .*--encoding"):
        pairs(path)
    for options in ({"encoding": "cp1252"}, {"trained": ReadOptions(encoding="cp1252")}):
        assert pairs(path, **options)[0] == ("Größe 5°", "a")
    for name, message in (
        ("utf-8", "line 2: the byte 0xf6"),
        ("latin-99", "no encoding"),
        ("hex", "no encoding"),
    ):
        with pytest.raises(InputError, match=message):
            pairs(path, encoding=name)
    assert pairs(saved(delimited(ARABIC)), trained=ReadOptions(encoding="cp1252")) == ARABIC


@pytest.mark.parametrize(
    "lines",
    [
        ["Text, call or email: they never answer", "good", "bad"],
        ["good\tvery good", "bad", "", "# so so"],
        ["Review; what review?", "text", '"quoted"', "sep=,"],
        ["5", "1 2 3"],
    ],
)
def test_no_line_of_a_txt_file_is_lost(saved, lines):
    assert read_texts(saved("\n".join(lines), "a.txt"), NO_OPTIONS, "text").to_list() == lines


@pytest.mark.parametrize(
    ("content", "rest"), [("Text\ngood\n", ["good"]), ("Text, please\nfine, ok\n", ["fine"])]
)
def test_a_txt_files_first_line_that_may_be_a_header_is_the_users_to_settle(saved, content, rest):
    path = saved(content, "a.txt")
    with pytest.raises(InputError, match="--header yes or --header no"):
        read_texts(path, NO_OPTIONS, "text")
    assert read_texts(path, ReadOptions(header="no"), "text").to_list() == content.splitlines()
    assert read_texts(path, ReadOptions(header="yes"), "text").to_list() == rest


@pytest.mark.parametrize("content", ["id,text\n1,one\n2,two\n", "Export\nid\ttext\n1\tone\n2\ttwo\n"])
def test_a_txt_file_may_hold_a_table(saved, content):
    assert read_texts(saved(content, "a.txt"), NO_OPTIONS, "text").to_list() == ["one", "two"]


def test_fasttexts_lines(saved):
    path = saved("__label__good fine, soup\n\nالخدمة سيئة __label__سيء\n__label__2 , a\tb\n", "a.train")
    assert pairs(path) == [("fine, soup", "good"), ("الخدمة سيئة", "سيء"), ("a\tb", "2")]
    for line, message in (("__label__a __label__b c", "the label is a list"), ("c", "no label")):
        with pytest.raises(InputError, match=f"line 3: {message}"):
            pairs(saved(f"__label__a b\n__label__b a\n{line}\n", "a.txt"))


def test_a_folder_for_each_class_of_texts(tmp_path):
    contents = {
        "all/train/pos/1.txt": "fine\nsoup\n",
        "all/train/سيء/a/2.TXT": "سيء",
        "all/test/pos/3.txt": "x",
    }
    for name, text in (contents | {"all/train/README.txt": "about", "all/train/pos/.hidden": "x"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text, encoding="utf-8")
    assert pairs(tmp_path / "all/train") == [("fine\nsoup", "pos"), ("سيء", "سيء")]
    assert read_texts(tmp_path / "all/train/pos", NO_OPTIONS, "text").to_list() == ["fine\nsoup"]
    with pytest.raises(InputError, match="holds 'test', 'train', each with folders"):
        pairs(tmp_path / "all")


NUMBERS = [[1, 1, -0.5], [1, 2, 1e3], [2, 1, 7]]


@pytest.mark.parametrize(
    ("content", "names"),
    [
        ("1 1 -0.5  \n1 2 1e3  \n2 1 7  \n", ["column 1", "column 2", "column 3"]),
        ("  a   b     c\n  1   1  -0.5\n  1 \t 2  1000\n\n  2   1     7\n", ["a", "b", "c"]),
        ("# a b c\n1 1 -0,5\n1 2 1000,0\n2 1 7,0\n", ["a", "b", "c"]),
        ('"a" "b b" "c"\n"1" 1 1 -0.5\n"2" 1 2 1000\n"3" 2 1 7\n', ["", "a", "b b", "c"]),
        ('"a","b","c"\n"x",1,1,-0.5\n"y",1,2,1000\n"z",2,1,7\n', ["", "a", "b", "c"]),
        ("a\tb\tc\n7\t1\t1\t-0.5\n8\t1\t2\t1000\n9\t2\t1\t7\n", ["", "a", "b", "c"]),
        ("a;b;c\n1;1;-0,5\n1;2;1 000\n2;1;7\n", ["a", "b", "c"]),
        ("a,b,c\n1,1,-0.5\n2,1,7\n1,2,1 000.0\n", ["a", "b", "c"]),
    ],
)
@pytest.mark.parametrize("name", ["a.txt", "a.csv", "a.dat"])
def test_numbers_between_spaces_and_the_row_names_of_r(saved, content, names, name):
    table = with_numbers_as_data(read_table(saved(content, name), ["y"]))
    assert (table.names, sorted(read_numbers(table, [-3, -2, -1]).tolist())) == (names, NUMBERS)


@pytest.mark.parametrize("content", ["y\n1 234\n2 345\n", "y\n1234\n2 345,0\n"])
def test_spaces_that_group_thousands_split_nothing(saved, content):
    assert read_numbers(read_table(saved(content)), [0]).tolist() == [[1234], [2345]]


def test_decimal_commas_without_quotes_are_no_row_names(saved):
    with pytest.raises(InputError, match="3 cells under a header of 2"):
        read_table(saved("ds,y\n1,2,5\n2,3,5\n3,4,5\n"))


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs a named pipe")
def test_a_pipe_is_read_once(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    threading.Thread(target=(tmp_path / "pipe").write_bytes, args=[delimited().encode()]).start()
    assert pairs(tmp_path / "pipe") == ROWS


def test_json_values_go_back_out_as_they_came(saved):
    records = [
        {"text": "a", "n": 10**30, "x": [1, {"y": None}]},
        {"text": "\ud800", "n": "b", "x": ["c"]},
    ] * 3000
    records[-1] = records[-1] | {"late": True}
    table = read_table(saved(json.dumps(records), "a.json"))
    lines = b"".join(table_chunks([table], "a.jsonl")).splitlines()
    assert [json.loads(line) for line in lines] == [{"late": None} | record for record in records]


def test_a_column_may_outgrow_the_store_of_its_recurring_texts(saved):
    values = [str(number // 3) for number in range(240_000)]
    table = with_numbers_as_data(read_table(saved("".join(f"{value},7\n" for value in values))))
    assert (table.texts(0).to_list(), table.texts(1).unique().to_list()) == (values, ["7"])
