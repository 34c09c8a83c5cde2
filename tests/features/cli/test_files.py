"""How `add --file` reads files as people save them, seen through `--dry-run`."""

import gzip
import json

import pytest

from tests.support.assertions import assert_clear_message

pytestmark = pytest.mark.any_database

ORDERS = [
    {"order": "007", "customer": "Zoë Müller"},
    {"order": "008", "customer": "Smith, John"},
    {"order": "009", "customer": "Li"},
]
CSV = 'order,customer\n007,Zoë Müller\n008,"Smith, John"\n009,Li\n'
SEMICOLONS = "order;customer\n007;Zoë Müller\n008;Smith, John\n009;Li\n"
HEADLESS = CSV.partition("\n")[2]
LINES = "".join(json.dumps(order, ensure_ascii=False) + "\n" for order in ORDERS)
ARRAY = json.dumps(ORDERS, indent=2, ensure_ascii=False)


@pytest.fixture
def read(project):
    def read(content, *args, name="-", exit_code=0):
        saved = content.encode() if isinstance(content, str) else content
        if name != "-":
            (project.path / name).write_bytes(saved)
        command = ("add", "echo", "--no-check", "--file", name, *args)
        if exit_code:
            return project.invoke(*command, input=saved, exit_code=exit_code)
        printed = project.invoke(*command, "--dry-run", input=saved).stdout
        return [json.loads(line) for line in printed.splitlines()]

    return read


@pytest.mark.parametrize("text", [CSV, LINES, ARRAY], ids=["csv", "lines", "array"])
def test_every_encoding_with_a_mark_and_every_line_end_is_read(read, text):
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"):
        for end in ("\n", "\r\n", "\r", "\r\r\n"):
            assert read(text.replace("\n", end).encode(encoding)) == ORDERS, (encoding, end)


ORDINARY = {
    "semicolons": SEMICOLONS,
    "tabs": SEMICOLONS.replace(";", "\t"),
    "bars": SEMICOLONS.replace(";", "|"),
    "Excel's hint": "sep=;\n" + SEMICOLONS,
    "empty rows": "\n,\n" + CSV.replace("009", " \n,\n009") + "\n\n",
    "no last line end": CSV.strip(),
    "Ctrl-Z": CSV + "\x1a",
    "spaces after commas": 'order, customer\n007, Zoë Müller\n008, "Smith, John"\n009, Li',
    "spaces in the header": CSV.replace("order,", " order ,"),
    "empty last column": CSV.replace("\n", ",\n"),
    "header ends with a comma": "order,customer,\n" + HEADLESS,
    "rows end with a comma": "order,customer\n" + HEADLESS.replace("\n", ",\n"),
    "blank lines": "\n" + LINES.replace("\n", "\n \n"),
    "files joined with their marks": LINES.replace("{", "\ufeff{"),
    "minified": json.dumps(ORDERS),
    "comma before the bracket": ARRAY.replace("}\n]", "},\n]"),
    "as jq prints": "\n".join(json.dumps(order, indent=2) for order in ORDERS),
    "pages of an API": json.dumps(ORDERS[:2]) + json.dumps(ORDERS[2:]),
}


@pytest.mark.parametrize("kind", ORDINARY)
def test_an_ordinary_file_reads_like_a_clean_one(read, kind):
    assert read(ORDINARY[kind]) == ORDERS


@pytest.mark.parametrize(
    ("name", "text", "payloads"),
    [
        ("a.csv", "sku\n007\nx|y\n009\n", [{"sku": "007"}, {"sku": "x|y"}, {"sku": "009"}]),
        ("a.csv", 'a,b\n" x\r\ny ","say ""hi"""\n', [{"a": " x\r\ny ", "b": 'say "hi"'}]),
        ("a.CSV", "[id],size\n1,5'3\"\n", [{"[id]": "1", "size": "5'3\""}]),
        (
            "a.csv",
            "a;net, EUR\nx;1,5\ny;2\n",
            [{"a": "x", "net, EUR": n} for n in ["1,5"]] + [{"a": "y", "net, EUR": "2"}],
        ),
        ("a.jsonl", '[]\n{"a": 1}\n', [{}, {"a": 1}]),
        ("a.jsonl", ARRAY, ORDERS),
        ("a.json", LINES, ORDERS),
        ("a.json", "[ ]", []),
        ("a.csv", "a,b\n", []),
        ("a.txt", "", []),
    ],
    ids=range(10),
)
def test_values_arrive_as_they_were_written(read, name, text, payloads):
    assert read(text, name=name) == payloads


def test_items_and_cells_may_straddle_what_is_read_at_once(read):
    payloads = [{"n": str(n), "text": 'é\\"' * size} for n, size in enumerate([9, 70_000] * 3)]
    rows = [f'{each["n"]},"{each["text"].replace(chr(34), chr(34) * 2)}"' for each in payloads]
    small = [{"n": n, "yes": True, "none": None} for n in range(6000)]

    assert read(json.dumps(payloads + small)) == payloads + small
    assert read("\r\n".join(["n,text", *rows])) == payloads


# What it is, the line and flag that the refusal names, and the flags that then read it rightly.
AMBIGUOUS = {
    "title": ("Orders\n\n" + CSV, "line 1", ["title", "--skip-lines"], "--skip-lines=2"),
    "padded title": ("Orders,\n" + CSV, "line 2", ["--skip-lines"], "--skip-lines=1"),
    "title with a comma": (
        "Orders, May\n" + SEMICOLONS,
        "line 2",
        ["--skip-lines"],
        "--skip-lines=1",
    ),
    "title as wide as the table": ("Orders, May\n\n" + CSV, "line 1", ["title"], "--skip-lines=2"),
    "title over semicolons": (
        "Orders\n" + SEMICOLONS,
        "line 2",
        ["further down"],
        "--skip-lines=1",
    ),
    "no header": (HEADLESS, "line 1", ["--columns"], "--columns=order,customer"),
    "duplicate columns": (
        "a,a\n" + HEADLESS,
        "line 1",
        ['"a"', "--columns"],
        "--skip-lines=1 --columns=order,customer",
    ),
    "index without a name": (
        "," + CSV.replace("\n0", "\n1,0"),
        "line 2",
        ["column 1", "--columns"],
        "--skip-lines=1 --columns=,order,customer",
    ),
    "Windows' encoding": (CSV.encode("cp1252"), "line 2", ["--encoding"], "--encoding=cp1252"),
}


@pytest.mark.parametrize("kind", AMBIGUOUS)
def test_a_doubt_is_refused_with_the_flag_that_settles_it(read, kind):
    content, line, words, flags = AMBIGUOUS[kind]

    assert_clear_message(read(content, exit_code=2), f"stdin, {line}:", *words)
    assert read(content, *flags.split()) == ORDERS


@pytest.mark.parametrize(
    ("text", "word", "flag", "last"),
    [
        ("a;b,c\n1;2,3\n", "--delimiter", "--delimiter=;", {"a": "1", "b,c": "2,3"}),
        ("sku,2025\nx,1\n", "--as-is", "--as-is", {"sku": "x", "2025": "1"}),
        ("Skus\n\nsku\nx\ny\n", "--skip-lines", "--skip-lines=2", {"sku": "y"}),
        ("a,b,n\nx,y,1\nTotal,,1", "totals", "--as-is", {"a": "Total", "b": "", "n": "1"}),
        ("a,n\n,(kg)\n", "units", "--as-is", {"a": "", "n": "(kg)"}),
    ],
    ids=["two delimiters", "year as a name", "title over one column", "totals", "units"],
)
def test_what_only_looks_odd_can_be_confirmed(read, text, word, flag, last):
    assert_clear_message(read(text, exit_code=2), word)
    assert read(text, flag)[-1] == last


@pytest.mark.parametrize(
    ("footer", "line"),
    [
        (",,\nSource: export of 3 May,,\n", 5),
        ("\nPrices are without tax,,\nAsk Ana,,\n\n", 5),
        ("\nExported on 3 May, by Ana,\n", 5),
        ("* estimated,,\n", 4),
        ("Total,,3\n\nSource: ERP,,\n", 4),
        (",Total (2 orders),3\n", 4),
        ("TOTAL,2,3\n", 4),
        ("Subtotal,,3\nz,c,1\n", 4),
    ],
)
def test_a_footer_is_refused_by_its_line(read, footer, line):
    text = "sku,note,n\nx,a,1\ny,b,2\n" + footer

    assert_clear_message(read(text, exit_code=2), f"line {line}:", "--as-is")
    assert len(read(text, "--as-is")) > 2


@pytest.mark.parametrize(
    "rows",
    [
        "x,a,1\nAna Ruiz,,",
        "x,a,1\n\nAna Ruiz,,\ny,b,2",
        "\nx,a,1\n\nAna Ruiz,,",
        "Total Oil,,1",
        "Sum,,4",
    ],
)
def test_a_row_with_few_values_is_data(read, rows):
    assert len(read("sku,note,n\n" + rows)) == rows.count(",") // 2


def test_skipping_a_title_does_not_let_a_row_of_totals_in(read):
    report = "Orders\n\nsku,note,n\nx,,1\ny,,2\nTotal,,3\n"

    assert_clear_message(read(report, "--skip-lines=2", exit_code=2), "line 6", "totals")


WRONG = {
    "stray comma": (lambda: CSV + "010,Ruiz, Ana\n", "line 5: the row has 3 cells"),
    "short row": (lambda: CSV + '\n"0\n10",x\n011\n', "line 8: the row has 1 cell"),
    "open quote": (lambda: CSV + '010,"Ana\n011,Bo\n', "line 5: a quote is not closed"),
    "joined files": (lambda: CSV + "\ufeff" + CSV, "line 5: the header is repeated"),
    "late bad byte": (
        lambda: b"a,b\n" + b"x,y\n" * 30_000 + b"\xe9,y\n",
        "line 30002: this is not UTF-8",
    ),
    "cut line": (lambda: LINES + '{"a": 1\n{"a": 2}\n', "line 4: this is not valid JSON"),
    "not an object": (lambda: LINES + "\n7\n", "line 5: a payload is a JSON object"),
    "NaN": (lambda: '[\n{},\n{"a": NaN}]', "line 3: payload cannot be stored"),
    "duplicate keys": (lambda: '{}\n{"a": 1, "a": 2}', 'line 2: the key "a"'),
    "cut array": (lambda: ARRAY[:-2], "no closing ]"),
    "missing comma": (lambda: "[{}\n{}]", "line 2: a comma is missing"),
    "text after the array": (lambda: "[{}]\n{}", "line 2: text follows"),
    "deep": (lambda: '{}\n{"a":' + "[" * 100_000, "line 2: the payload is nested deeper"),
    "large item": (lambda: '{}\n{"a": "' + "x" * 9_000_000 + '"}', "line 2: payload is larger"),
    "endless item": (lambda: '{"a": "' + "x" * 70_000_000, "8 MiB"),
    "large cell": (lambda: "a,b\nx," + "x" * 9_000_000, "line 2: the row is larger"),
    "workbook": (lambda: b"PK\x03\x04\x14\x00", "save it as CSV"),
    "gzip": (lambda: gzip.compress(CSV.encode()), "unpack it"),
}


@pytest.mark.parametrize("kind", WRONG)
def test_a_bad_row_is_named_by_its_line_and_nothing_is_added(project, read, kind):
    content, words = WRONG[kind]

    assert_clear_message(read(content(), exit_code=2), words)
    assert project.queue.count() == 0
