"""Files as people save them give the examples of a clean one, and broken ones name their line."""

import bz2
import csv
import gzip
import io
import json
import lzma
import zipfile

import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lexp.data.examples import Pair, Text
from lexp.data.formats import json_stream
from lexp.data.formats.row import MOST_CHARACTERS
from lexp.spec.errors import InputError
from support.corpora import read

PAIRS = [
    ("Café, “naïve”; costs 5 €?", "007"),
    ('Say "{x}" and ${y}\non two lines', " 1.50"),
    ("=1+1\ttabbed", "NA"),
    ("null", "42"),
]
ROWS = [{"prompt": prompt, "completion": completion} for prompt, completion in PAIRS]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(delimiter=",", header=("prompt", "completion"), rows=PAIRS, **options):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n", **options).writerows([header, *rows])
    return text.getvalue()


def examples(tmp_path, name, content, **data):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return read(tmp_path / name, **data)[0]


LAYOUTS = {
    "lines.jsonl": JSONL,
    "lines.json": JSONL,
    "lines.txt": JSONL,
    "no suffix": JSONL,
    "blank lines.jsonl": "\n \n" + JSONL.replace("}\n", "}\n\n\t\n"),
    "no last newline.jsonl": JSONL.strip(),
    "escaped.jsonl": "\n".join(map(json.dumps, ROWS)),
    "pretty.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "case.jsonl": JSONL.replace('"prompt"', '" Prompt "', 2).replace('"completion"', '"COMPLETION"'),
    "numbers.jsonl": JSONL.replace('"42"', "42"),
    "extra.jsonl": JSONL.replace('{"prompt', '{"id": [{"a": null}], "prompt'),
    "list.json": json.dumps(ROWS),
    "list.jsonl": json.dumps(ROWS, indent=4),
    "wrapped.json": json.dumps({"version": 1, "tags": ["a"], "data": ROWS, "more": {}}, indent=1),
    "lists.json": json.dumps(pd.DataFrame(ROWS).to_dict("list")),
    **{f"{way}.json": pd.DataFrame(ROWS).to_json(orient=way) for way in ("columns", "index", "split", "table")},
    "commas.csv": table(),
    "UPPER.CSV": table(quoting=csv.QUOTE_ALL),
    "semicolons.csv": table(";"),
    "pipes.csv": table("|"),
    "tabs.tsv": table("\t"),
    "tabs.csv": table("\t"),
    "excel.txt": table("\t"),
    "sep.csv": "sep=;\n" + table(";"),
    "title.csv": "My questions, March 2026\n\n" + table(),
    "padded title.csv": "Text;\n;\n" + table(";"),
    "names.csv": table(header=(" Question ", "ANSWER")),
    "index.csv": pd.DataFrame(ROWS).to_csv(lineterminator="\n"),
    "empty rows.csv": table() + ",\n,\n\n",
    "trailing.csv": table(header=("query", "response", ""), rows=[(*pair, "") for pair in PAIRS]),
    "joined.csv": table(rows=PAIRS[:2]) + table(rows=PAIRS[2:]),
}
SAVINGS = {
    "utf-8": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16-be with a bom": lambda text: f"\ufeff{text}".encode("utf-16-be"),
    "utf-16-le without": lambda text: text.encode("utf-16-le"),
    "utf-32": lambda text: text.encode("utf-32"),
    "windows-1252": lambda text: text.encode("cp1252"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "gzip": lambda text: gzip.compress(text.encode("utf-16")),
    "bzip2": lambda text: bz2.compress(text.encode()),
    "xz": lambda text: lzma.compress(text.encode()),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_every_layout_in_every_encoding(tmp_path, name):
    for saving, save in SAVINGS.items():
        assert examples(tmp_path, name, save(LAYOUTS[name])) == PAIRS, saving


def test_parquet_and_arrow(tmp_path):
    frame = pd.DataFrame(ROWS)
    frame.to_feather(tmp_path / "rows.arrow")
    with pa.ipc.new_stream(tmp_path / "stream.arrow", pa.Schema.from_pandas(frame)) as stream:
        stream.write_table(pa.Table.from_pandas(frame))
    assert read(tmp_path / "rows.arrow")[0] == read(tmp_path / "stream.arrow")[0] == PAIRS
    assert examples(tmp_path, "rows.parquet", frame.to_parquet()) == PAIRS
    assert examples(tmp_path, "rows.parquet.gz", gzip.compress(frame.to_parquet())) == PAIRS


def test_what_was_assumed_is_noted(tmp_path):
    (tmp_path / "rows.csv").write_bytes(LAYOUTS["title.csv"].encode("cp1252"))
    assert read(tmp_path / "rows.csv")[1] == [
        "is not UTF-8, and was read as Windows-1252",
        "has its header on line 3; the lines above it are left out",
    ]


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.jsonl", '{"prompt": "a\u2028b\x85c", "completion": 1.50}', [("a\u2028b\x85c", "1.50")]),
        ("a.jsonl", '{"q": 1e3, "a": true}\n\ufeff{"q": -2, "a": "x"}', [("1e3", "true"), ("-2", "x")]),
        ("a.csv", "prompt,completion\na\u2028b\x0cc,d", [("a\u2028b\x0cc", "d")]),
        ("a.csv", 'prompt, completion\nhi, "there, you"', [("hi", "there, you")]),
        ("a.csv", 'prompt, completion\nhi," Paris"\na 5" nail, x', [("hi", " Paris"), ('a 5" nail', " x")]),
        ("a.tsv", 'prompt\tcompletion\n"Hi," he said\t"open\nb\tc', [('"Hi," he said', '"open'), ("b", "c")]),
        ("a.csv", "Text\nab, cd\nef", [Text("ab, cd"), Text("ef")]),
        ("a.json", '["one", "two"]', [Text("one"), Text("two")]),
        ("a.json", '{"prompt": "only", "completion": "row", "tags": [{"id": 1}]}', [("only", "row")]),
    ],
)
def test_values_stay_as_written(tmp_path, name, content, expected):
    assert examples(tmp_path, name, content) == expected


GOOD = '{"prompt": "a", "completion": "b"}\n'


def workbook():
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        archive.writestr("xl/workbook.xml", "")
    return content.getvalue()


BROKEN = {
    "unfinished.jsonl": (GOOD * 2 + '{"prompt": "a", "compl\n' + GOOD, "line 3: not valid JSON. The line ends inside"),
    "cut.jsonl": (GOOD + '\n{"prompt": "a"', "line 3: not valid JSON"),
    "cut.json": ("[\n" + GOOD + "," + GOOD, "line 4: not valid JSON: expected ',' or ']'"),
    "python.jsonl": (GOOD + "{'prompt': 'a'}", "line 2: not valid JSON. Expecting property name"),
    "missing.jsonl": (GOOD * 3 + '{"prompt": "a"}', "line 4: 'completion' is missing"),
    "null.jsonl": (GOOD + '{"prompt": "a", "completion": null}', "line 2: 'completion' is null"),
    "nan.jsonl": (GOOD + '{"prompt": "a", "completion": NaN}', "line 2: 'completion' is null"),
    "list.jsonl": (GOOD + '{"prompt": "a", "completion": ["b"]}', "line 2: 'completion' should be text"),
    "number.jsonl": (GOOD + "7\n", "line 2: a row should be an object"),
    "twice.jsonl": (GOOD + '{"prompt": "a", "prompt": "b"}', "line 2: the key 'prompt' occurs twice"),
    "digits.jsonl": (GOOD + '{"prompt": ' + "9" * 5000 + "}", "line 2: a number has too many digits"),
    "unknown.jsonl": ('{"in": "a", "out": "b"}', "line 1: the columns 'in', 'out' are not recognised"),
    "ambiguous.jsonl": ('{"problem": "", "solution": "", "answer": ""}', "could each be the completion"),
    "splits.json": (json.dumps({"train": ROWS, "test": ROWS}), "both 'train' and 'test' hold rows"),
    "deep.jsonl": (GOOD + '{"x": ' + "[" * 65 + "]" * 65 + "}", "line 2: the row is nested deeper than"),
    "deeper.jsonl": (GOOD + "[" * 100_000, "line 2: the row is nested deeper than"),
    "long.jsonl": (GOOD + '{"prompt": "' + "a" * 3 * MOST_CHARACTERS, "line 2: the row is longer than"),
    "long first.jsonl": (json.dumps({"text": "a" * MOST_CHARACTERS}), "line 1: the row is longer than"),
    "long.csv": ("prompt,completion\na,b\na," + "b" * 2 * MOST_CHARACTERS, "line 3: the row is longer than"),
    "ragged.csv": ('prompt,completion\n"a\nb",c\nd,e,f\n', "line 4: 3 cells, but the header has 2"),
    "short.csv": ("prompt,completion\na,b\nc\n", "line 3: 'completion' is missing"),
    "open quote.csv": ('prompt,completion\na,b\nc,"d\ne,f\n', "line 3: a quote is never closed"),
    "twice.csv": ("prompt,completion,completion\na,b,c\n", "line 1: the column 'completion' occurs twice"),
    "no header.csv": ("hello,world\na,b\n", "line 1: the columns 'hello', 'world' are not recognised"),
    "header only.csv": ("prompt,completion\n", "holds no rows"),
    "empty.jsonl": ("", "holds no rows"),
    "empty.csv": ("\n", "holds no rows"),
    "mixed.jsonl": (JSONL.encode() + JSONL.encode("cp1252"), "line 5: this is not UTF-8 text"),
    "cyrillic.csv": ("prompt,completion\nжизнь,любви\n".encode("cp1251"), "line 2: this is not UTF-8"),
    "zeros.jsonl": (GOOD.encode() + bytes(64), "line 2: this is not UTF-8 text"),
    "cut.jsonl.gz": (gzip.compress(JSONL.encode())[:-20], "cannot be read"),
    "cut.parquet": (pd.DataFrame(ROWS).to_parquet()[:-20], "is damaged"),
    "null.parquet": (pd.DataFrame({"q": ["a", "b"], "a": [1, None]}).to_parquet(), "row 2: 'a' is null"),
    "sheet.csv": (workbook(), "save the sheet as CSV"),
    "pointer.jsonl": ("version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_file_is_named_with_its_line_and_cause(tmp_path, name):
    content, message = BROKEN[name]
    with pytest.raises(InputError) as refused:
        examples(tmp_path, name, content)
    assert str(refused.value).startswith(str(tmp_path / name))
    assert message in str(refused.value)


@pytest.mark.parametrize("text", ["Text, they say, is easy.\nIt is not.\n", "Text\nA story.\n", "[Act 1]\n{aside}\n"])
def test_prose_is_not_taken_for_a_table(tmp_path, text):
    assert examples(tmp_path, "story.txt", text) == [Text(text)]


def test_a_wrapped_list_may_be_larger_than_any_row(tmp_path):
    rows = [{"text": "a" * 100_000}] * 90
    assert len(examples(tmp_path, "rows.json", json.dumps({"data": rows}))) == 90


# Bare CR is a line ending, and a NUL is not text.
words = st.text(st.characters(codec="utf-8", exclude_characters="\r\x00"), max_size=30)
pairs = st.lists(st.builds(Pair, words, words.map("x{}".format)), min_size=1, max_size=8)


@given(pairs, st.sampled_from(",;\t|"), st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
def test_whatever_pythons_csv_writes_comes_back(tmp_path_factory, rows, delimiter, encoding):
    content = table(delimiter, rows=rows).encode(encoding)
    assert examples(tmp_path_factory.getbasetemp(), "any.csv", content) == rows


@given(pairs, st.booleans(), st.sampled_from([None, 1]), st.booleans(), st.integers(1, 40))
def test_whatever_json_holds_comes_back_wherever_the_blocks_end(tmp_path_factory, rows, listed, indent, escape, block):
    objects, options = [row._asdict() for row in rows], {"indent": indent, "ensure_ascii": escape}
    content = json.dumps(objects, **options) if listed else "\n".join(json.dumps(o, **options) for o in objects)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_stream, "_BLOCK", block)
        assert examples(tmp_path_factory.getbasetemp(), "any.json", content) == rows


@given(st.text("ab \n", min_size=1, max_size=3000), st.integers(2, 60))
def test_passages_are_the_whole_text_and_only_the_last_one_ends(tmp_path_factory, text, seq_len):
    found = examples(tmp_path_factory.getbasetemp(), "any.txt", text, seq_len=seq_len)
    assert "".join(passage.text for passage in found) == text
    assert [passage.ends for passage in found] == [False] * (len(found) - 1) + [True]


@given(st.sampled_from(sorted(LAYOUTS)), st.data())
def test_damage_anywhere_gives_examples_or_a_clear_error(tmp_path_factory, name, data):
    content = LAYOUTS[name].encode()
    start = data.draw(st.integers(0, len(content)))
    damaged = content[:start] + data.draw(st.binary(max_size=3)) + content[start + data.draw(st.integers(0, 40)) :]
    try:
        found = [type(example) in (Pair, Text) for example in examples(tmp_path_factory.getbasetemp(), name, damaged)]
    except InputError as refused:
        found = [name in str(refused)]
    assert all(found)


@pytest.mark.parametrize(("header", "answers"), [("question, answer", ["a", "b"]), ("question,answer", [" a", " b"])])
def test_a_space_after_every_comma_is_layout_only_if_the_header_has_it_too(tmp_path, header, answers):
    assert [pair.completion for pair in examples(tmp_path, "typed.csv", f"{header}\nx, a\ny, b\n")] == answers
