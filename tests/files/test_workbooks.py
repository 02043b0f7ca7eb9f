"""Workbooks are written with XlsxWriter, which saves as Excel does, and not with the library that reads them."""

import csv
import datetime
import io
import re
import zipfile

import openpyxl
import pytest
import xlsxwriter

from shunter import InputError
from shunter.files.excel.number_formats import shown
from shunter.files.write import check_output
from tests.fake_provider.server import Say

TICKETS = [["id", "text"], ["007", "Crème; how?\nNow"], ["008", "Late"]]


def workbook(edit=None, options=None, **sheets):
    """Each sheet is a list of rows. A cell that is a tuple has a value and a number format."""
    file = io.BytesIO()
    with xlsxwriter.Workbook(file, {"strings_to_formulas": False} | (options or {})) as book:
        for name, rows in sheets.items():
            sheet = book.add_worksheet(name)
            for number, row in enumerate(rows):
                for index, cell in enumerate(row):
                    value, style = (
                        (cell[0], book.add_format({"num_format": cell[1]})) if type(cell) is tuple else (cell, None)
                    )
                    sheet.write(number, index, value, style)
        if edit:
            edit(*book.worksheets())
    return file.getvalue()


def with_xml(content, pattern, replacement):
    out = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(content)) as old, zipfile.ZipFile(out, "w") as new:
        for name in old.namelist():
            new.writestr(name, re.sub(pattern, replacement, old.read(name)) if "sheet1" in name else old.read(name))
    return out.getvalue()


@pytest.fixture
def prompts(read):
    def prompts(content, template="{text}", **options):
        rows = read(content, "in.xlsx", template=template, **options)
        return [(row.id, row.request["messages"][0]["content"]) for row in rows]

    return prompts


@pytest.mark.parametrize(
    "content",
    [
        workbook(A=TICKETS),
        workbook(A=[["Text of tickets"], ["Text"], ["ID ", "TEXT"], [], *TICKETS[1:], [], ["", " "]]),
        workbook(A=[[], ["", "Tickets, March"], [], *(["", *row] for row in TICKETS)]),
        workbook(A=[*TICKETS[:2], TICKETS[0], TICKETS[2]]),
        workbook(A=[TICKETS[0], [(7, "000"), "Crème; how?\r\nNow"], [(8, "000"), "Late"]]),
        workbook(Cover=[["Quarterly report"]], Data=TICKETS, Empty=[]),
        workbook(lambda old, new: (new.activate(), old.hide()), Old=[["text"], ["x"]], New=TICKETS),
        workbook(
            lambda sheet: (sheet.merge_range("A1:A2", "id"), sheet.merge_range("B1:B2", "text")),
            A=[[None, None, "Dates"], [None, None, "opened"], *TICKETS[1:]],
        ),
        workbook(options={"constant_memory": True}, A=TICKETS),
        with_xml(workbook(A=TICKETS), rb'<dimension ref="[^"]*"', b'<dimension ref="A1"'),
    ],
    ids=[
        "clean",
        "title",
        "offset",
        "two headers",
        "padded ids",
        "cover",
        "hidden sheet",
        "high header",
        "inline",
        "wrong size",
    ],
)
def test_a_workbook_as_people_save_it_reads_like_a_clean_one(prompts, content):
    assert prompts(content) == [tuple(row) for row in TICKETS[1:]]


@pytest.mark.parametrize("date_1904", [False, True])
@pytest.mark.parametrize(
    ("cell", "text"),
    [
        ((datetime.date(2026, 3, 1), "dd/mm/yyyy"), "2026-03-01"),
        ((datetime.datetime(2026, 3, 1, 13, 5), 22), "2026-03-01 13:05:00"),
        ((datetime.time(9, 30), "h:mm"), "09:30:00"),
        ((datetime.timedelta(hours=26, minutes=30), "[h]:mm"), "26:30:00"),
        ((0.155, "0.0%"), "15.5%"),
        ((1.25, "h:mm"), "06:00:00"),
        (0.1 + 0.2, "0.3"),
        (123456789012345, "123456789012345"),
    ],
)
def test_a_model_gets_a_cell_as_its_user_sees_it(prompts, cell, text, date_1904):
    assert prompts(workbook(options={"date_1904": date_1904}, A=[["text"], [cell]])) == [("row-1", text)]


@pytest.mark.parametrize(
    ("number", "number_format", "text"),
    [
        (1234.5, '"$"#,##0.00', "$1,234.50"),
        (-1234.5, "#,##0.00 [$€-407]", "-1,234.50 €"),
        (-5, "#,##0_);[Red](#,##0)", "(5)"),
        (-5, "0;[Red]0", "-5"),
        (0, '_("$"* #,##0.00_);_("$"* \\(#,##0.00\\);_("$"* "-"??_);_(@_)', "$-"),
        (2.675, "0.00", "2.68"),
        (0.5, "#.##", ".5"),
        (42, '"INV-"0000', "INV-0042"),
        (12345678, "000-00-0000", "012-34-5678"),
        (2_500_000, '0.0,,"M"', "2.5M"),
        (3, 'General" kg"', "3 kg"),
        (1234, "[<=99999]00000;00000-0000", "01234"),
        (2125550199, "[<=9999999]###-####;(###) ###-####", "(212) 555-0199"),
        (1.5, "# ?/?", "1.5"),
        (12000, "0.00E+00", "12000"),
        (7, ";;;", "7"),
    ],
)
def test_a_number_is_shown_under_its_format(number, number_format, text):
    assert shown(number, number_format) == text


def test_sheets_that_could_each_be_meant_need_a_choice(prompts):
    content = workbook(March=TICKETS, April=[["text"], ["Rain"]])
    with pytest.raises(InputError, match=r"several sheets.*'March', 'April'.*--sheet"):
        prompts(content)
    with pytest.raises(InputError, match=r"no sheet 'Aprl' .*'April'"):
        prompts(content, sheet="Aprl")
    assert prompts(content, sheet="april") == [("row-1", "Rain")]


def test_a_cell_merged_over_rows_belongs_to_each(prompts):
    content = workbook(
        lambda sheet: sheet.merge_range("A2:A3", "Ann"), A=[["who", "text"], [None, "a"], [None, "b"], [None, "c"]]
    )
    assert [prompt for _, prompt in prompts(content, "{who}:{text}")] == ["Ann:a", "Ann:b", ":c"]


def test_a_formula_reads_as_its_result_and_one_without_is_refused(prompts):
    def formula(result):
        return workbook(lambda sheet: sheet.write_formula("B2", "=A2*2", None, result), A=[["n", "text"], [2]])

    assert prompts(formula(4)) == [("row-1", "4")]
    with pytest.raises(InputError, match="row 2: the cell B2 holds the error #N/A"):
        prompts(formula("#N/A"))
    with pytest.raises(InputError, match="row 2: the cell B2 is a formula that was saved without its result"):
        prompts(with_xml(formula(4), rb"<v>4</v>", b"<v></v>"))
    with pytest.raises(InputError, match="saved without its result"):
        prompts(formula(0))  # XlsxWriter's placeholder for any result.


def test_hidden_rows_run_with_a_warning(read, prompts):
    assert len(prompts(workbook(lambda sheet: sheet.set_row(1, options={"hidden": True}), A=TICKETS))) == 2
    assert "has 1 hidden or filtered row" in read.file.warnings[0]


def test_more_rows_than_a_sheet_holds_are_refused_beforehand(tmp_path):
    with pytest.raises(InputError, match="holds only 1,048,575 rows"):
        check_output(tmp_path / "o.xlsx", [], 1_048_576)


def test_tickets_in_a_workbook_get_described_labels_and_keep_their_cells(project, fake_provider):
    fake_provider.respond = lambda seen: Say("=Billing" if "charged" in seen.prompt else "Other")
    rows = [
        ["Tickets"],
        ["id", "opened", "share", "paid", "text"],
        [(7, "000"), (datetime.date(2026, 3, 1), "dd.mm.yyyy"), (0.15, "0%"), True, "I was charged twice"],
        ["008", "unknown", 2, None, "=1+1", "a note"],
    ]
    project.write("in.xlsx", workbook(Tickets=rows))
    project.write("labels.yaml", "=Billing: About money\nOther:\n")
    options = ("--template", "{text}", "--labels-file", "labels.yaml", "--column", "topic", "--model", "small")
    project.shunter("run", "in.xlsx", "-o", "out.xlsx", *options)
    assert "\n- =Billing: About money\n- Other" in fake_provider.seen[0].system
    results, receipt = openpyxl.load_workbook(project.folder / "out.xlsx").worksheets
    assert list(results.values) == [
        ("id", "opened", "share", "paid", "text", "column_6", "topic", "model", "cost_usd", "error"),
        (7, datetime.datetime(2026, 3, 1), 0.15, True, "I was charged twice", None, "=Billing", "small", 0.00012, None),
        ("008", "unknown", 2, None, "=1+1", "a note", "Other", "small", 0.00012, None),
    ]
    assert [cell.number_format for cell in results[2][:3]] == ["000", "dd.mm.yyyy", "0%"]
    assert "f" not in {cell.data_type for row in results for cell in row}
    assert "$0.00024" in str(list(receipt.values))
    project.shunter("results", "batch_1", "-o", "out.csv")
    assert list(csv.reader((project.folder / "out.csv").read_text().splitlines()))[1][:3] == [
        "007",
        "2026-03-01",
        "0.15",
    ]


def test_any_reply_fits_a_cell(client, project, fake_provider, read):
    replies = {"control": "a\x00b\x1b _x000D_ #N/A", "long": "😀" * 20_000}
    fake_provider.respond = lambda seen: Say(replies[seen.prompt])
    client.run([{"prompt": name} for name in replies], "out.xlsx", model="small")
    control, long = read((project.folder / "out.xlsx").read_bytes(), "in.xlsx", template="{response}")
    assert control.fields["response"] == replies["control"]
    assert len(long.fields["response"].encode("utf-16-le")) <= 2 * 32_767
    assert long.fields["response"].endswith("results as .csv have all of it]")
