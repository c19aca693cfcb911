"""Files of text, with or without labels, read as the clean file does or are refused with the cause."""

import csv
import gzip
import unicodedata

import pandas as pd
import pytest

from lanework.engine import InputError
from lanework.engine.workloads.data import tables
from lanework.engine.workloads.data.text_files import read_labelled_texts, read_texts
from tests.shared import DATA, needs_shared

TEXTS = [f"the café scene number {number} was {'fine' if number % 3 else 'dull'}" for number in range(30)]
TEXTS[3:9] = ["NA", "null", 'a "fine", long; film', "two\n\nparagraphs\there", "bad \ufffd byte", "12"]
LABELS = [int(number % 3 > 0) for number in range(30)]
FRAME = pd.DataFrame({"label": [("neg", "pos")[label] for label in LABELS], "text": TEXTS})
SIMPLE = "".join(f"{('neg', 'pos')[number % 2]}\tfilm number {number}\n" for number in range(20))


def write(tmp_path, name, content):
    path = tmp_path / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def to_csv(frame=FRAME, **options):
    return frame.to_csv(**{"index": False} | options)


def to_json_lines(frame=FRAME):
    return frame.to_json(orient="records", lines=True)


SAVED_FORMS = {
    "header.csv": to_csv(),
    "no header.csv": to_csv(header=False),
    "text first.csv": to_csv(FRAME[["text", "label"]], header=False),
    "tabs.tsv": to_csv(sep="\t"),
    "tabs.txt": to_csv(sep="\t", header=False),
    "commas.txt": to_csv(),
    "commas without header.txt": to_csv(header=False),
    "two header rows.csv": "Row,,Review data\n" + to_csv(index=True, index_label="id"),
    "separate accents.csv": unicodedata.normalize("NFD", to_csv())
    .replace("pos", "pose\u0301", 3)
    .replace("pos,", "posé,"),
    "semicolons.csv": to_csv(sep=";"),
    "semicolons without header.csv": to_csv(sep=";", header=False),
    "excel hint.csv": "sep=;\n" + to_csv(sep=";"),
    "windows.CSV": to_csv(lineterminator="\r\n").encode("utf-8-sig"),
    "utf-16.tsv": to_csv(sep="\t").encode("utf-16"),
    "all quoted.tsv": to_csv(sep="\t", quoting=csv.QUOTE_ALL),
    "index.csv": to_csv(index=True),
    "index without header.csv": to_csv(index=True, header=False),
    "numbered columns.csv": to_csv(FRAME.set_axis([0, 1], axis=1), index=True),
    "other names.csv": to_csv(FRAME.set_axis(["Sentiment", "Review Text"], axis=1)),
    "unknown names.csv": to_csv(FRAME.set_axis(["Stimmung", "Satz"], axis=1)),
    "extra columns.csv": to_csv(FRAME.assign(tweet_id=range(30), split=["a", "b"] * 15, stars=[1, 2, 3] * 10)),
    "title and empty rows.csv": "Film reviews\n\n" + to_csv() + ",\n\n",
    "empty columns.csv": to_csv(FRAME.assign(a="", b=""), header=False),
    "concatenated.csv": to_csv(FRAME[:10]) + "\ufeff" + to_csv(FRAME[10:]),
    "numbers.csv": to_csv(FRAME.assign(label=LABELS), header=False),
    "floats.csv": to_csv(FRAME.assign(label=[float(label) for label in LABELS])),
    "signs.csv": to_csv(FRAME.assign(label=[2 * label - 1 for label in LABELS])),
    "mixed case.csv": to_csv().replace("pos", "Pos", 4),
    "packed.csv.gz": gzip.compress(to_csv().encode()),
    "rows.jsonl": to_json_lines(),
    "rows.txt": to_json_lines(),
    "booleans.jsonl": to_json_lines(FRAME.assign(label=[bool(label) for label in LABELS], tags=[["a"]] * 30)),
    "nested.jsonl": to_json_lines(pd.DataFrame({"review": FRAME.to_dict("records")})),
    "plain.parquet": FRAME.to_parquet(),
    "indexed.parquet": FRAME.assign(label=LABELS).set_index("text").to_parquet(),
    "categories.parquet": FRAME.astype({"label": "category"}).to_parquet(),
}


@pytest.mark.parametrize("name", SAVED_FORMS)
def test_each_saved_form_gives_the_same_examples(tmp_path, name):
    path = write(tmp_path, name, SAVED_FORMS[name])
    corpus = read_labelled_texts(path, outputs=2)
    assert (corpus.texts, corpus.labels, corpus.warnings) == (TEXTS, LABELS, ())
    assert read_texts(path).texts == TEXTS


@needs_shared
@pytest.mark.parametrize("path", sorted((DATA / "text").glob("*")), ids=lambda path: path.name)
def test_public_files_read_as_the_clean_one(path):
    clean = [line.split("\t") for line in (DATA / "text" / "clean.txt").read_text("utf-8").splitlines()]
    corpus = read_labelled_texts(path, outputs=2)
    assert corpus.labels == [int(label == "pos") for label, _ in clean]
    assert [text.removesuffix("\n\nsecond paragraph") for text in corpus.texts] == [text for _, text in clean]
    assert read_texts(path).texts == corpus.texts


@pytest.mark.parametrize("texts", [['"so it began', "and went on", 'and ended"'], ['"Fine" film', 'a 5" disc', "x y"]])
def test_bare_quotes_in_a_tab_separated_file_are_text(tmp_path, texts):
    path = write(tmp_path, "d.tsv", SIMPLE + "".join(f"pos\t{text}\n" for text in texts))
    assert read_labelled_texts(path, outputs=2).texts[20:] == texts


def test_a_first_label_that_is_a_usual_column_name_is_not_a_header(tmp_path):
    path = write(tmp_path, "d.tsv", SIMPLE.replace("neg", "comment"))
    assert len(read_labelled_texts(path, outputs=2).texts) == 20


def test_labels_keep_the_meaning_that_the_network_gives_them(tmp_path):
    assert read_labelled_texts(write(tmp_path, "d.txt", "2\tbuy\n10\thello\n"), outputs=11).labels == [2, 10]
    assert read_labelled_texts(write(tmp_path, "d.txt", SIMPLE), 3, ["POS", "NEUTRAL", "NEG"]).labels[:2] == [2, 0]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("d.txt", "", "no text"),
        ("d.csv", "text,label\n", "no text"),
        ("d.jsonl", "\n", "no text"),
        ("d.xlsx", "", "not a .txt, .csv, .tsv, .jsonl or .parquet file"),
        ("d.txt", "ok\ndéjà vu".encode("cp1252"), "line 2 is not text in UTF-8"),
        ("d.txt", "One paragraph.\n\nAnother one.\n", "has no labels"),
        ("d.txt", SIMPLE + "\nno tab here\n" + SIMPLE, "line 22 has one cell"),
        ("d.txt", "no tab here\n" + SIMPLE, "line 1 has one cell"),
        ("d.csv", to_csv() + "pos,fine, really\n", "line 34 has 3 cells"),
        ("d.csv", to_csv() + 'pos,"never closed\nneg,dull\n', "line 34: a cell starts with a quotation mark"),
        ("d.csv", to_csv() + ",no label\n", "line 34 has no label"),
        ("d.csv", to_csv() + "pos,\n", "line 34 has no text"),
        ("d.csv", to_csv() + "poss,a typo\n", "3 labels.*'poss', first at d.csv, line 34"),
        ("d.csv", to_csv(FRAME.assign(label=LABELS)) + "NA,unrated\n", "line 34 has the label 'NA'"),
        ("d.csv", to_csv(FRAME[["text"]], index=True), "no column of labels.*column 1 .*, text"),
        ("d.csv", to_csv(FRAME[["text"]].assign(split=["a", "b"] * 15)), "no column of labels"),
        ("d.csv", to_csv(FRAME[["text"]].assign(toxic=LABELS, rude=LABELS)), r"could be the label \(toxic, rude\)"),
        ("d.csv", to_csv(FRAME[["label"]].assign(left=TEXTS, right=TEXTS)), r"could be the text \(left, right\)"),
        ("d.csv", "a,b\n1,2\n3,4\n", "no column of text"),
        ("d.jsonl", to_json_lines() + '{"text": "cut', "line 31 is not valid JSON"),
        ("d.jsonl", to_json_lines() + '\n{"text": "a", "label": null}', "line 32 has no label"),
        ("d.jsonl", '{"text": "a b", "labels": [1, 2]}', "labels holds lists"),
        ("d.parquet", FRAME.assign(label=[*LABELS[:-1], None]).to_parquet(), "row 30 has no label"),
        ("d.parquet", "text", "Cannot read d.parquet as Parquet"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 40 else "",
)
def test_a_file_that_a_classifier_cannot_use(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        read_labelled_texts(write(tmp_path, name, content), outputs=2)


@pytest.mark.parametrize(
    ("name", "content", "texts"),
    [
        ("d.csv", "text\nOne, two.\nThree, four.\n", ["One, two.", "Three, four."]),
        ("d.csv", '"One, two."\nThree.\n', ["One, two.", "Three."]),
        ("d.jsonl", '{"id": 1, "text": "a"}\n{"id": 2, "text": null}\n', ["a"]),
        ("d.jsonl", '"a b"\n"c \\ud83d"\n', ["a b", "c ?"]),
        ("d.txt", "Well, yes.\nWell, no.\n\nSo, then \ufffd.", ["Well, yes.\nWell, no.", "So, then \ufffd."]),
        ("d.txt", "if a:\n\tb()\n\tc()\n\n\td()", ["if a:\n\tb()\n\tc()", "\td()"]),
        ("d.txt", "a cat\tun chat\n\na dog\tun chien\nthe end", ["a cat\tun chat", "a dog\tun chien", "the end"]),
    ],
)
def test_a_language_model_needs_no_labels(tmp_path, name, content, texts):
    assert read_texts(write(tmp_path, name, content)).texts == texts


def test_the_summary_names_the_columns_and_a_warning_names_unread_text(tmp_path):
    corpus = read_labelled_texts(write(tmp_path, "d.csv", to_csv(FRAME.assign(title=TEXTS))), outputs=2)
    assert corpus.summary == (
        '30 texts from the column "text", with 2 labels (neg, pos) from the column "label" (not read: title)'
    )
    assert "also text in title" in corpus.warnings[0]


@pytest.mark.parametrize("texts", [["a" * 900] * 100, [f"{number}" * 900 for number in range(100)]])
def test_a_parquet_file_that_unpacks_past_the_limit(tmp_path, monkeypatch, texts):
    monkeypatch.setattr(tables, "MAX_TEXT_BYTES", 10_000)
    with pytest.raises(InputError, match="unpacks to more than the limit"):
        read_texts(write(tmp_path, "d.parquet", pd.DataFrame({"text": texts}).to_parquet()))
