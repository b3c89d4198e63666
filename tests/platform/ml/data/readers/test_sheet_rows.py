"""A workbook gives the rows that its sheet would give as CSV."""

import csv
import datetime
import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.office import LOCKED_OFFICE_FILE, edited, ods, xlsx, zipped
from weightline.base.errors import InputError
from weightline.ml.data.readers import formats
from weightline.ml.data.readers.number_formats import shown
from weightline.ml.data.readers.rows import read_documents, read_rows

SHEET = "xl/worksheets/sheet1.xml"
EPOCH = datetime.datetime(1899, 12, 30)
MOMENT = datetime.datetime(2024, 3, 9, 14, 5, 7)
BOTH = pytest.mark.parametrize("make", [xlsx, ods])


@pytest.fixture
def rows(saved):
    def read(name, content, sheet=None):
        local, file = saved(name, content)
        file = file.model_copy(update={"path": formats.suffixes_to_read(name, sheet)})
        return [(row.place, row.values) for row in read_rows(local, file, None)]

    return read


@pytest.mark.parametrize(
    ("number", "code", "text"),
    [
        (0.1 + 0.2, "General", "0.3"),
        (123456789012345, "General", "123456789012345"),
        (3.0, "@", "3"),
        (2.675, "0.00", "2.68"),
        (0.256, "0.0%", "25.6%"),
        (501, "00000", "00501"),
        (-1234567.5, "#,##0", "-1,234,568"),
        (-0.001, "0.00", "0.00"),
        (-1234.5, '"$"#,##0.00_);[Red]\\("$"#,##0.00\\)', "($1,234.50)"),
        (9.5, "#,##0.00\\ [$€-407]", "9.50 €"),
        (0, '0;-0;"none"', "none"),
        (2500000, '0.0,,"M"', "2.5M"),
        (5551234567, "[<=9999999]###-####;(###) ###-####", "(555) 123-4567"),
        (99999, "0.00E+00", "1.00E+05"),
        (2.75, "# ?/?", "2 3/4"),
        (1.5, "[h]:mm", "36:00"),
        (45360.5, "dddd, d mmm yy h:mm AM/PM", "Saturday, 9 Mar 24 12:00 PM"),
        (45360, 'ggge"年"m"月"', "2024-03-09"),
        (1, "yyyy-mm-dd", "1900-01-01"),
        (1e12, "yyyy", "1000000000000"),
    ],
)
def test_a_number_is_shown_in_its_format(number, code, text):
    assert shown(number, code, EPOCH) == text


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.floats(-1e300, 1e300), st.text('0#?.,%/ ;"\\E+-ymdhs[]<=5@_', max_size=9))
def test_any_format_gives_a_text(number, code):
    assert isinstance(shown(number, code, EPOCH), str)


@pytest.mark.parametrize("epoch", [EPOCH, datetime.datetime(1904, 1, 1)])
def test_dates_times_and_booleans_are_as_shown(rows, epoch):
    cells = {
        (MOMENT, "dd/mm/yyyy hh:mm:ss"): "09/03/2024 14:05:07",
        (MOMENT, "mm-dd-yy"): "2024-03-09",
        (MOMENT.time(), "h:mm AM/PM"): "2:05 PM",
        (datetime.timedelta(hours=30), "[h]:mm:ss"): "30:00:00",
        True: "TRUE",
        "007": "007",
        "a_x000D_\nb": "a\nb",
    }
    book = xlsx(lambda book: setattr(book, "epoch", epoch), S=[["text"], *([c] for c in cells)])

    assert [values["text"] for _, values in rows("a.xlsx", book)] == list(cells.values())


@BOTH
@pytest.mark.parametrize(
    "table",
    [
        [
            ["Our FAQ", ""],
            ["", ""],
            [" Question", "Answer"],
            ["a, b?", 'x "y"'],
            ["", ""],
            ["c", ""],
        ],
        [["text"], ["one; two"], ["three"]],
        [
            ["Frage", "Antwort", ""],
            ["a", "b", "a note"],
            ["Frage", "Antwort", ""],
            ["c", "#N/A", ""],
        ],
    ],
)
def test_the_rows_and_their_numbers_are_those_of_the_csv(rows, make, table):
    csv.writer(text := io.StringIO()).writerows(table)
    name = f"a.{make.__name__}"

    found = [(place.replace(name, "a.csv"), row) for place, row in rows(name, make(S=table))]

    assert found == rows("a.csv", text.getvalue())
    assert len(found) == 2


@BOTH
def test_a_table_may_begin_anywhere_below_titles(rows, make):
    table = [["", "", "FAQ"], ["", "By", "Ann"], [], ["", "question", "answer"], ["", "q", "a"]]
    name = f"a.{make.__name__}"

    assert rows(name, make(S=table)) == [(f"{name}:5", {"question": "q", "answer": "a"})]


@BOTH
def test_one_of_several_sheets_must_be_named(rows, make):
    name = f"a.{make.__name__}"
    book = make(**{"Train": [["text"], ["a"]], "Prüfung 1.2": [["text"], ["b"]], "Empty": []})

    assert rows(name, book, "prüfung 1.2") == [(f"{name}[Prüfung 1.2]:2", {"text": "b"})]
    with pytest.raises(InputError, match=r"has 2 sheets: 'Train', 'Prüfung 1\.2'.*sheet: "):
        rows(name, book)
    with pytest.raises(InputError, match=r"has no sheet 'Trian'\. Did you mean Train"):
        rows(name, book, "Trian")


def test_a_hidden_sheet_is_read_only_by_name(rows):
    sheets = {"Shown": [["text"], ["a"]], "Hidden": [["text"], ["b"]]}
    hidden = xlsx(lambda book: setattr(book["Hidden"], "sheet_state", "hidden"), **sheets)

    for name, book in {"a.xlsx": hidden, "a.ods": ods(**sheets)}.items():
        assert [rows(name, book, s)[0][1]["text"] for s in (None, "Hidden")] == ["a", "b"]


def test_a_formula_gives_its_stored_result_and_is_refused_without_one(rows):
    book = xlsx(S=[["id", "text"], [1, "=1+1"]])
    empty = "<v></v>"

    assert rows("a.xlsx", edited(book, SHEET, (empty, "<v>2</v>")))[0][1]["text"] == "2"
    blank = edited(book, SHEET, ('<c r="B2"', '<c r="B2" t="str"'))
    assert rows("a.xlsx", blank)[0][1]["text"] == ""
    formula = '<table:table-cell table:formula="of:=1+1"/>'
    for name, content in [
        ("a.xlsx", book),
        ("a.xlsx", edited(book, SHEET, (empty, "<v>0</v>"))),  # As XlsxWriter leaves it.
        ("a.ods", ods(S=[["id", "text"], ["1", formula]])),
    ]:
        with pytest.raises(InputError, match=":2: the formula in column 2 has no stored result"):
            rows(name, content)


@pytest.mark.parametrize("claimed", ["A1:XFD1048576", "A1:A1"])
def test_the_dimensions_that_a_sheet_claims_are_ignored(rows, claimed):
    book = edited(xlsx(S=[["id", "text"], [1, "a"]]), SHEET, ("A1:B2", claimed))

    assert rows("a.xlsx", book) == [("a.xlsx:2", {"id": "1", "text": "a"})]


def repeated(count, text):
    cell = f'<table:table-cell table:number-columns-repeated="2">{text}</table:table-cell>'
    return f'<table:table-row table:number-rows-repeated="{count}">{cell}</table:table-row>'


def test_ods_repeats_spaces_comments_and_merged_cells(rows):
    rich = (
        "<table:table-cell><office:annotation><text:p>Note</text:p></office:annotation><text:p>a"
        '<text:s text:c="2"/><text:span>b</text:span></text:p><text:p>c</text:p></table:table-cell>'
    )
    covered = "<table:covered-table-cell><text:p>unseen</text:p></table:covered-table-cell>"
    table = [["text", "b"], repeated(2, "<text:p>x</text:p>"), repeated(10**6, ""), [rich, covered]]

    assert rows("a.ods", ods(S=table)) == [
        *((f"a.ods:{line}", {"text": "x", "b": "x"}) for line in (2, 3)),
        ("a.ods:1000004", {"text": "a  b\nc", "b": ""}),
    ]


def test_an_error_cell_is_no_document(saved):
    book = xlsx(S=[["text"], ["#REF!"], ["What #REF! means"]])

    assert list(read_documents(*saved("a.xlsx", book), None, {})) == ["What #REF! means"]


@pytest.mark.parametrize(
    ("name", "make", "said"),
    [
        ("a.xlsx", lambda: LOCKED_OFFICE_FILE, "is locked with a password"),
        ("a.ods", lambda: zipped({"META-INF/manifest.xml": "<encryption-data/>"}), "is locked"),
        ("a.xlsx", lambda: LOCKED_OFFICE_FILE[:8], "older format"),
        ("a.xlsx", lambda: xlsx(S=[["text"]])[:-99], "is damaged"),
        ("a.xlsx", lambda: "text\nreally CSV\n", "not what its name says"),
        ("a.xlsx", lambda: zipped({"a.xml": " " * 17_000_000}), "limit of 16,000,000 bytes"),
        ("a.ods", lambda: ods(S=[repeated(10**9, "<text:p>x</text:p>")]), "cells repeat"),
        ("a.ods", lambda: ods(S=[['a<text:s text:c="9999999999"/>']]), "longer than the limit"),
    ],
)
def test_a_workbook_that_cannot_be_read_says_why(rows, name, make, said):
    with pytest.raises(InputError, match=f"^{name}.*{said}"):
        rows(name, make())
