import bz2
import csv
import gzip
import io
import json
import lzma
import shutil

import duckdb
import numpy as np
import pytest
from hdcc.runtime.errors import HdccError
from hdcc.surrogate.text.reading import read_articles, read_corpora, read_corpus
from xopen import xopen

TEXTS = [
    "The café by the harbour opens early, and the first ferry leaves before the bread has cooled.",
    "Tides rise twice a day; sailors read the table, add the offset, and write it in the log.",
    'A résumé should fit on one page.\nShe said "no", twice, and then she said nothing more.',
    "# Bees find clover by scent and colour, then return to the hive and dance the direction.",
]
PICTURE = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR\0\0\0\1\0\0\0\1\x08\0\0\0\0:~\x9bU"


def lines(records):
    return "\n".join(json.dumps(record, ensure_ascii=False) for record in records)


def table(header, rows, separator=",", **dialect):
    file = io.StringIO()
    csv.writer(file, delimiter=separator, **dialect).writerows([*filter(None, [header]), *rows])
    return file.getvalue()


RECORDS = [{"text": text} for text in TEXTS]
LINES, ROWS = lines(RECORDS), list(enumerate(TEXTS))
CSV = table(["id", "text"], ROWS)
FORMS = {
    "lines.jsonl": LINES,
    "windows.JSONL": "\ufeff" + LINES.replace("\n", "\r\n\r\n") + "\r\n",
    "joined.jsonl": "".join(f"\ufeff{line}\n" for line in LINES.split("\n")),
    "decomposed.jsonl": LINES.replace("é", "e\u0301"),
    "lines.json": LINES,
    "lines.txt": LINES,
    "list.jsonl": json.dumps(RECORDS, indent=2),
    "strings.json": json.dumps(TEXTS),
    "wrapped.json": json.dumps({"version": "1", "train": RECORDS[:2], "test": RECORDS[2:]}),
    "columns.json": json.dumps({"id": [0, 1, 2, 3], "text": TEXTS}),
    "pandas.json": json.dumps({"id": {n: n for n, _ in ROWS}, "text": dict(ROWS)}),
    "content.jsonl": lines({"url": f"https://example.org/page/{n}", "content": t} for n, t in ROWS),
    "null.jsonl": lines([RECORDS[0], {"text": None}, None, {}, *RECORDS[1:]]),
    "packed.jsonl.gz": gzip.compress(LINES.encode()),
    "packed.jsonl.bz2": bz2.compress(LINES.encode()),
    "packed.csv.xz": lzma.compress(CSV.encode("utf-16")),
    "unnamed-packing.jsonl": gzip.compress(LINES.encode()),
    **{f"{e}.jsonl": LINES.encode(e) for e in ("utf-16", "utf-16-be", "utf-32", "cp1252")},
    "comma.csv": CSV,
    "old-mac.csv": CSV.replace("\r\n", "\r"),
    "semicolon.csv": table(["ID", "Text "], ROWS, ";").encode("cp1252"),
    "quoted.csv": table(["id", "body"], ROWS, quoting=csv.QUOTE_ALL),
    "headless.csv": table(None, ROWS),
    "one-column.csv": table(["text"], ([text] for text in TEXTS)),
    "bare-commas.csv": table(["text"], ([text] for text in TEXTS), "\t"),
    "titled.csv": f"Harbour report,\n,\n{CSV},\n,\n",
    "excel.csv": f"sep=,\r\n{CSV}",
    "fenced.csv": f"```csv\n{CSV}```\n",
    "titled-body.csv": "Harbour report\n" + table(["id", "body"], ROWS),
    "commas.tsv": CSV,
    "twice.csv": CSV + CSV,
    "tabs.tsv": table(["id", "text"], ROWS, "\t"),
    "spreadsheet.txt": table(["id", "note"], ROWS, "\t").encode("utf-16"),
}
CHAT = [{"role": "user", "content": "Add.\n\n1 and 2"}, {"role": "assistant", "content": "3"}]
CHATS = {
    "messages.jsonl": lines([{"id": "a", "messages": CHAT}]),
    "bare.jsonl": lines([CHAT]),
    "spaced.jsonl": lines([[m | {"role": f" {m['role'].title()} "} for m in CHAT]]),
    "parts.jsonl": lines(
        [{"messages": [m | {"content": [{"type": "text", "text": m["content"]}]} for m in CHAT]}]
    ),
    "sharegpt.json": json.dumps(
        [
            {
                "conversations": [
                    {"from": "human", "value": "Add.\n\n1 and 2"},
                    {"from": "gpt", "value": "3"},
                ]
            }
        ]
    ),
    "alpaca.json": json.dumps(
        [{"instruction": "Add.", "input": "1 and 2", "output": "3", "text": "x"}]
    ),
    "alpaca.csv": table(["instruction", "input", "output"], [["Add.", "1 and 2", "3"]]),
    "completion.jsonl": lines([{"prompt": "Add.\n\n1 and 2", "completion": "3"}]),
    "messages.csv": table(["id", "messages"], [[1, json.dumps(CHAT)]]),
}


def texts(path, column=None):
    return [article.text for article in read_articles(path, column)]


def as_parquet(source):
    target = source.with_name("table [1].parquet")
    duckdb.sql(f"SELECT *, now() AS at FROM read_json('{source}')").write_parquet(str(target))
    return target


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_articles(written, name):
    assert texts(written(name, FORMS[name])) == TEXTS


@pytest.mark.parametrize("name", CHATS)
def test_every_form_of_chat_gives_the_same_messages(written, name):
    corpus = read_corpus(written(name, CHATS[name]))
    assert [list(article.messages) for article in corpus.articles] == [CHAT]
    assert corpus.describe()["chats"] == 1


@pytest.mark.parametrize("separator", ",;\t")
@pytest.mark.parametrize("header", [["body"], ["id", "body"]])
def test_text_full_of_separators_and_quotes_keeps_its_cells(written, separator, header):
    random, marks = np.random.default_rng(0), [*",;|\t\n'\"#\\", " word", " other words"]
    cells = [f"Text, {n} {''.join(random.choice(marks, 60))}." for n in range(30)]
    rows = ([n, cell][-len(header) :] for n, cell in enumerate(cells))
    assert texts(written("a.csv", table(header, rows, separator))) == cells


def test_parquet_holds_text_or_chats(written):
    assert texts(as_parquet(written("a.jsonl", LINES))) == TEXTS
    (chat,) = read_articles(as_parquet(written("b.jsonl", CHATS["messages.jsonl"])))
    assert list(chat.messages) == CHAT


@pytest.mark.parametrize("kind", ["zip", "gztar"])
def test_an_archive_is_read_as_its_folder(written, tmp_path, kind):
    written("texts/a.jsonl", lines(RECORDS[:3]))
    written("texts/.hidden.txt", "Not this.")
    with xopen(tmp_path / "texts" / "b.txt.zst", "w", encoding="utf-8", threads=0) as file:
        file.write(TEXTS[3])
    archive = shutil.make_archive(tmp_path / "all", kind, tmp_path / "texts")
    assert texts(archive) == texts(tmp_path / "texts") == TEXTS


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Мороз и солнце, день чудесный. " * 4, "cp1251"),
        ("今天的天气很好。我们一起去公园散步。然后回家吃饭。" * 4, "gb18030"),
        ("今日は天気がいいので、公園を散歩してから家に帰ります。" * 4, "shift_jis"),
        ("The word. " * 25_000 + "A naïve café.", "utf-8"),
    ],
    ids=lambda value: value[:9],
)
def test_other_scripts_and_late_accents_keep_their_letters(written, text, encoding):
    assert "".join(texts(written("a.txt", text.encode(encoding)))) == text.strip()


def test_records_with_one_title_are_one_article(written):
    titled = {"Tea": TEXTS[:2], "Rain": TEXTS[2:]}
    rows = [[title, text] for title in titled for text in titled[title]]
    squad = [{"title": t, "paragraphs": [{"context": p} for p in ps]} for t, ps in titled.items()]
    for path in (
        written("a.csv", table(["title", "text"], rows)),
        written("squad.json", json.dumps({"data": squad})),
    ):
        assert texts(path) == ["\n\n".join(paragraphs) for paragraphs in titled.values()]


@pytest.mark.parametrize(
    "prose",
    ["\tOne.\n\tTwo.", "Name:\tTea\nIt is hot.\nIt is sweet.", "text, and more\ntext, less"],
)
def test_prose_with_tabs_or_commas_is_no_table(written, prose):
    assert texts(written("a.txt", prose)) == [prose.strip()]


def test_several_columns_are_listed_and_one_can_be_chosen(written):
    path = written("a.csv", table(["id", "Question", "answer"], ([n, t, t[::-1]] for n, t in ROWS)))
    with pytest.raises(HdccError, match=r'"question", "answer"\. Choose one with --column'):
        read_corpus(path)
    assert texts(path, "question") == TEXTS
    both = read_corpora([path, None, written("b.jsonl", LINES)], "Question")
    assert both[0] == both[2] and both[1] is None
    for other in (path, written("b.jsonl", LINES), written("c.txt", "Prose."), None):
        with pytest.raises(HdccError, match="--column body names no column"):
            read_corpora([other], "body")


def test_what_a_folder_leaves_out_is_counted_and_said(written, tmp_path, capsys):
    written("texts/a.txt", "\ufeffOne.\r\nTwo.\r\n")
    written("texts/again.txt", "One. Two.")
    written("texts/cover\x1b.png", PICTURE)
    written("texts/empty.txt", "\n")
    written("texts/.DS_Store", b"\0\xff")
    written("elsewhere/b.jsonl", '{"text": "Three."}\n{"text": null}')
    for name, target in {"linked": "../elsewhere", "loop": ".", "gone": "nowhere"}.items():
        (tmp_path / "texts" / name).symlink_to(target)
    corpus = read_corpus(tmp_path / "texts")
    assert [" ".join(article.text.split()) for article in corpus.articles] == [
        "One. Two.",
        "Three.",
    ]
    assert corpus.left_out == {
        "hidden files or folders": 1,
        "files with no text": 2,
        "broken links or special files": 1,
        "records with no text": 1,
        "repeated articles": 1,
    }
    said = capsys.readouterr().err
    assert "files with no text: 2" in said and "cover\\x1b.png is not text" in said
    assert not any(word in json.dumps(corpus.describe()) for word in ("Three", tmp_path.name))


def test_a_data_sets_settings_are_passed_over_but_an_unclear_table_is_not(written, tmp_path):
    written("set/train.jsonl", LINES)
    written("set/info.json", json.dumps({"description": TEXTS[0], "citation": TEXTS[1]}))
    assert texts(tmp_path / "set") == TEXTS
    written("set/unclear.csv", table(["a", "b"], ([text, text] for text in TEXTS)))
    with pytest.raises(HdccError, match=r"unclear\.csv has several columns"):
        read_corpus(tmp_path / "set")
    assert read_corpus(tmp_path / "set", "text").left_out == {"files with no text": 2}


def test_a_folder_with_one_book_is_that_book(written, prose, tmp_path):
    alone = read_articles(written("shelf/book.txt", prose(1000)))
    assert len(alone) > 10 and read_articles(tmp_path / "shelf") == alone


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"text": "x"}\n{"text": ', "line 2 is not JSON"),
        ("a.json", '[\n{"text": "x",}]', "line 2 is not JSON: .* at column 1[34]$"),
        ("a.json", '{"data": [{"paragraphs": [{}]}]}', "there is no text"),
        ("a.json", "[" * 100_000, "cannot read"),
        ("a.json", "[" * 600 + "]" * 600, "there is no text"),
        ("a.jsonl", '{"id": 1, "size": 2}', 'no text .*: its columns are "id", "size"$'),
        ("a.jsonl.gz", FORMS["packed.jsonl.gz"][:-20], "cannot unpack .*cut short"),
        ("a.zip", "Not an archive.", "cannot unpack"),
        ("a.parquet", "Not a table.", "cannot read .*a.parquet as a table"),
        ("a.csv", "id,text\n1,Tea\n2,Rain, and more", "row 2 below the header .* more cells"),
        ("a.csv", "id,text\n", "there is no text"),
        ("a.xlsx", "", "save it as CSV"),
        ("a.png", PICTURE, "is not text"),
        ("a.txt", " \n", "there is no text"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_bad_text_is_refused_with_its_cause(written, name, content, message):
    with pytest.raises(HdccError, match=message):
        read_articles(written(name, content))


def test_the_command_line_starts_without_the_libraries_that_read_text_and_checkpoints(python):
    code = "import sys, hdcc.tools.cli.app as app; app.build(); print(*sys.modules)"
    assert not {"chardet", "duckdb", "xopen", "huggingface_hub"} & set(python(code).split())
