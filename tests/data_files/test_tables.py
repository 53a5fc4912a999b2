import csv
import io
import json
import time
import tracemalloc
from decimal import Decimal

import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import layerknn as lk
from layerknn.data.records import Intake, Reading
from layerknn.data.settings import Settings
from layerknn.data.sources import read_samples
from layerknn.data.tables import writers
from layerknn.data.tables.formats import open_table

ROWS = [("007", "NA", "a"), ("1.10", 'Où, "vraiment";\nici', "b"), ("2024-01-02", "# null", "a")]
CLEAN = 'id,text,label\n007,NA,a\n1.10,"Où, ""vraiment"";\nici",b\n2024-01-02,# null,a\n'


def read(path, takes="text", labelled=True, remembered=None, mixed=False, **options):
    reading = Reading(remembered or Settings(), Intake(takes, mixed=mixed), **options)
    found = read_samples(path, reading, labelled)
    return [(sample.id, sample.value, sample.label) for sample in found.read()]


def write(folder, content, name="data.csv"):
    path = folder / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def delimited(rows, separator=",", **dialect):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, **dialect).writerows([("id", "text", "label"), *rows])
    return text.getvalue()


SAVED = {
    "clean": CLEAN,
    "semicolons": delimited(ROWS, ";"),
    "tabs": delimited(ROWS, "\t"),
    "pipes": delimited(ROWS, "|"),
    "all quoted": delimited(ROWS, quoting=csv.QUOTE_ALL),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "UTF-16": CLEAN.encode("utf-16"),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "mixed line ends": CLEAN.replace("\n", "\r\n", 2),
    "no last line end": CLEAN.rstrip(),
    "header in capitals": CLEAN.replace("id,text,label", "ID, Text ,LABEL"),
    "spaces after commas": CLEAN.replace(",", ", ").replace("Où,  ", "Où, "),
    "empty rows": "\n" + CLEAN.replace("a\n", "a\n\n,,\n  \n"),
    "separator at row ends": CLEAN.replace("a\n", "a,\n"),
}


@pytest.mark.parametrize("form", SAVED)
@pytest.mark.filterwarnings("ignore:.*left out the empty row")
def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path, form):
    assert read(write(tmp_path, SAVED[form])) == ROWS


@pytest.mark.parametrize("title", ["Tickets\n\n", "Tickets,,\n", "a, b, c, d, e\nlabel: all\n"])
@pytest.mark.parametrize("separator", ",;")
def test_rows_above_the_header_are_left_out_with_a_word(tmp_path, title, separator):
    with pytest.warns(UserWarning, match="is the header"):
        assert read(write(tmp_path, title + delimited(ROWS, separator))) == ROWS


@settings(max_examples=25)
@given(
    st.lists(st.text(" a,;|\t\"'\n#\\", max_size=8), min_size=1, max_size=5),
    st.sampled_from(",;\t"),
)
@pytest.mark.filterwarnings("ignore:.*text is empty")
def test_any_texts_come_back_as_they_were_written(tmp_path, texts, separator):
    rows = [(str(index), text, "a") for index, text in enumerate(texts)]
    assert read(write(tmp_path, delimited(rows, separator))) == rows


@pytest.mark.parametrize("suffix", [".xlsx", ".jsonl", ".parquet", ".TSV"])
def test_every_format_gives_the_same_samples_under_any_file_name(tmp_path, suffix):
    frame = pd.DataFrame(ROWS, columns=["Id", "Text", "Label"])
    save = {
        ".xlsx": lambda frame, path: frame.to_excel(path, index=False, startrow=2, startcol=1),
        ".jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
        ".parquet": lambda frame, path: frame.to_parquet(path),
        ".TSV": lambda frame, path: frame.to_csv(path, sep="\t"),
    }[suffix]
    folder = tmp_path / "label=other"
    folder.mkdir()
    save(frame, folder / f"it's [1]*{suffix}")
    save(frame[:1], folder / f"it's 1{suffix}")
    assert read(folder / f"it's [1]*{suffix}") == ROWS


def test_typed_cells_read_as_they_are_shown(tmp_path):
    pd.DataFrame({"id": [7], "text": [1.5], "label": [1]}).to_excel(
        tmp_path / "a.xlsx", index=False
    )
    assert read(tmp_path / "a.xlsx") == [("7", "1.5", "1")]
    lines = write(tmp_path, '{"id": 12345678901234567890, "text": 1.10, "label": 1}\n\n', "a.jsonl")
    assert read(lines) == [("12345678901234567890", "1.10", "1")]


def test_the_commas_of_a_single_column_are_text(tmp_path):
    found = read(write(tmp_path, "text\nyes; no\nwell, then\n"), labelled=False)
    assert [text for _, text, _ in found] == ["yes; no", "well, then"]


TOP = 'id,text,label\n\n1,"two\n\nlines",a\n\n'


@pytest.mark.filterwarnings("ignore:.*left out the empty row")
@pytest.mark.parametrize(
    ("rest", "cause"),
    [
        ("2,hi, you,b\n3,c, d,c\n4,c, d,c\n", "more cells"),
        ("2,a,b,c,d,e\n", "more cells"),
        ("2,hi\n3,c,c\n", "fewer cells"),
        ("Total: 1\n", "fewer cells"),
        ('2,"hi,b\n3,c,c\n', "not closed"),
        ('2,"hi" there,b\n', "text after a closing one"),
        ("2,hi,\n", "label is empty"),
        (",hi,a\n", "id is empty"),
        ("1,hi,a\n", 'has the id "1" too'),
        (f"2,{'a' * 1_000_001},a\n", "1,000,000 characters"),
    ],
    ids=lambda value: value[:20],
)
def test_a_broken_row_is_named_as_a_spreadsheet_numbers_it(tmp_path, rest, cause):
    with pytest.raises(lk.Error, match=f"data.csv, row 5: .*{cause}"):
        read(write(tmp_path, TOP + rest))


def test_an_open_quote_in_the_first_cell_does_not_swallow_the_rest(tmp_path):
    with pytest.raises(lk.Error, match=r"row 3: .*not closed"):
        read(write(tmp_path, 'text,label\nfine,a\n"open,a\nlost,b\n'))


def test_a_row_that_breaks_far_down_is_refused_too(tmp_path):
    with pytest.raises(lk.Error, match=r"row 30002: .*more cells"):
        read(write(tmp_path, "text,label\n" + "fine,a\n" * 30_000 + "a,b,c,d\n"))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "", "is empty"),
        ("a.csv", 'text,"label\na,b\n', "row 1: .*not closed"),
        ("a.csv", "text,label\n", "holds no samples"),
        ("a.csv", "text,category\na,b\n", 'no column "label".*"category".*label_column='),
        ("a.csv", "text,label,label\na,b,c\n", '2 columns "label"'),
        ("a.csv", CLEAN.encode("cp1252"), "row 3: this is not utf-8.*encoding="),
        ("a.jsonl", '{"text": "a", "label": 1}\n{"text": \n', "row 2: it is not a JSON object"),
        ("a.jsonl", json.dumps([{"text": "a"}]), "row 1: it is not a JSON object"),
        ("a.jsonl", '{"text": ["a"], "label": 1}', 'row 1: "text" holds a list'),
        ("a.jsonl", '{"text": "a", "label": {"b": 1}}', 'row 1: "label" holds a list, an object'),
        ("a.jsonl", '{"text": "a", "label": NaN}', "row 1: the label is empty"),
        ("a.jsonl", '\n{"text": "\\ud83d", "label": 1}', 'row 2: "text" holds half of a surrogate'),
        ("a.xlsx", CLEAN, "as a workbook"),
        ("a.parquet", CLEAN, "Cannot read"),
        ("a.docx", CLEAN, "Cannot tell the format"),
    ],
)
def test_a_file_that_cannot_be_used_says_why(tmp_path, name, content, message):
    with pytest.raises(lk.Error, match=message) as error:
        read(write(tmp_path, content, name))
    assert name in str(error.value)


def test_another_encoding_can_be_named(tmp_path):
    assert read(write(tmp_path, CLEAN.encode("cp1252")), encoding="cp1252") == ROWS


def test_of_several_sheets_of_data_one_has_to_be_chosen(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Read me"])
    for name in ("train", "test"):
        book.create_sheet(name).append(["text", "label"])
        book[name].append([name, "a"])
        book.save(tmp_path / f"{name}.xlsx")
    with pytest.warns(UserWarning, match='only the sheet "train"'):
        assert read(tmp_path / "train.xlsx") == [(None, "train", "a")]
    with pytest.raises(lk.Error, match="sheet="):
        read(tmp_path / "test.xlsx")
    assert read(tmp_path / "test.xlsx", sheet="test") == [(None, "test", "a")]


def test_an_empty_text_keeps_its_row(tmp_path):
    with pytest.warns(UserWarning, match="empty in row 2"):
        assert read(write(tmp_path, "text,label\n,a\n")) == [(None, "", "a")]


def test_columns_come_from_the_option_then_the_run_then_the_usual_name(tmp_path):
    path = write(tmp_path, "text,label,kind,sort\nt,a,b,c\n")
    assert read(path, remembered=Settings(label_column="kind"))[0][2] == "b"
    assert read(path, remembered=Settings(label_column="kind"), label_column="Sort")[0][2] == "c"
    assert read(path, remembered=Settings(label_column="absent"))[0][2] == "a"
    with pytest.raises(lk.Error, match='no column "key"'):
        read(path, id_column="key")


def numbers(tmp_path, content, **options):
    return [row[1].tolist() for row in read(write(tmp_path, content), None, False, **options)]


@pytest.mark.parametrize(
    "content",
    [
        "x,y\n0.5,1250\n-2,1\n",
        "x;y\n0,5;1250\n−2;1,000\n",
        "x;y\n0,5;1.250\n-2;1\n",
        "x;y\n0,5;1\xa0250,00\n-2;1\n",
        'x,y\n0.5,"1,250"\n-2,1.000\n',
        ",x,label,y,id\n0,.5,a,1.25E+03,1\n1, -2 ,b,TRUE,2\n",
    ],
)
def test_features_are_the_named_columns_besides_label_and_id(tmp_path, content):
    assert numbers(tmp_path, content) == [[0.5, 1250], [-2, 1]]


def test_features_are_found_by_name_in_any_order(tmp_path):
    remembered = Settings(feature_columns=["petal_width", "b"])
    assert numbers(tmp_path, "B,note,Petal Width\n1,hi,2\n", remembered=remembered) == [[2, 1]]
    with pytest.raises(lk.Error, match='no column "petal_width"'):
        numbers(tmp_path, "b,c\n1,2\n", remembered=remembered)


@pytest.mark.parametrize("cell", ["1,234", "", "NaN", "inf", "1e39", "5 kg", "1,23.5"])
def test_a_number_that_is_missing_or_ambiguous_is_not_guessed(tmp_path, cell):
    with pytest.raises(lk.Error, match=f'row 3: "{cell}" in column "y"'):
        numbers(tmp_path, f"x;y\n1;2\n3;{cell}\n")


@pytest.mark.parametrize("suffix", [".parquet", ".jsonl", ".csv"])
def test_a_record_of_nulls_keeps_its_place(tmp_path, suffix):
    path, frame = tmp_path / f"a{suffix}", pd.DataFrame({"text": ["a", None, "b", None]})
    {
        ".parquet": lambda: frame.to_parquet(path),
        ".jsonl": lambda: frame.to_json(path, orient="records", lines=True),
        ".csv": lambda: frame.to_csv(path, index=False),
    }[suffix]()
    with pytest.warns(UserWarning, match="text is empty in row [23], [45]"):
        assert [text for _, text, _ in read(path, labelled=False)] == ["a", "", "b", ""]


def test_empty_rows_of_a_spreadsheet_are_left_out_with_a_word(tmp_path):
    pd.DataFrame({"text": ["a", None, "b"]}).to_excel(tmp_path / "a.xlsx", index=False)
    one = write(tmp_path, "text\na\n\nb\n\n", "one.csv")
    for path in (tmp_path / "a.xlsx", one, write(tmp_path, "text,label\na,\n,\nb,\n")):
        with pytest.warns(UserWarning, match=r"left out the empty row 3\."):
            assert [text for _, text, _ in read(path, labelled=False)] == ["a", "b"]


def test_nan_is_no_text_and_only_used_columns_have_to_be_plain(tmp_path):
    lines = write(tmp_path, '{"text": NaN, "tags": ["a"], "note": "\\ud83d"}', "a.jsonl")
    parquet = tmp_path / "a.parquet"
    columns = {"text": [float("nan")], "tags": [["a"]], "point": [{"a": 1}], "raw": [b"a"]}
    pq.write_table(pa.table(columns), parquet)
    for path in (lines, parquet):
        with pytest.warns(UserWarning, match="text is empty in row 1"):
            assert read(path, labelled=False) == [(None, "", None)]
    for column in ("tags", "point", "raw"):
        with pytest.raises(lk.Error, match=f'row 1: "{column}" holds a list, an object or bytes'):
            read(parquet, labelled=False, text_column=column)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.tsv", 'text\tlabel\nfine\ta\n"so, he\ta\nlost\tb\n\nsaid"\tb\n'),
        ("a.csv", 'id,text\nt1,fine\nt2,"so he\nt3,a nail of 2"\n'),
        ("a.txt", 'text\nfine\n"so he\nsaid"\n'),
        ("a.csv", 'id,text,label\n1,fine,a\n2,"so he,a\n3,said",b\n'),
        ("a.csv", 'text,label\nfine,a\n"so he,a\nlost,c\nsaid",b\nlast,c\n'),
        ("a.csv", 'label,text\na,fine\nb,"so he\na,said"\n'),
    ],
)
def test_rows_that_stray_quotes_join_are_refused(tmp_path, name, content):
    with pytest.raises(lk.Error, match="row 3: double quotes join lines"):
        read(write(tmp_path, content, name), labelled=False)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("takes", ["text", None])
@pytest.mark.parametrize(
    ("content", "texts"),
    [
        ("text\nfirst\nid, label, text, file\n", ["first", "id, label, text, file"]),
        ('text,kind\n"image, path, id",label\nlast,a\n', ["image, path, id", "last"]),
        ('text,kind\n"Hello,\nit broke",a\n', ["Hello,\nit broke"]),
        ('id,text\nt1,"Hello\nthanks, Ann"\n', ["Hello\nthanks, Ann"]),
        ('text\n"Hello\nit broke"\n', ["Hello\nit broke"]),
    ],
)
def test_no_text_is_taken_for_the_header_or_for_rows(tmp_path, content, texts, takes):
    assert [text for _, text, _ in read(write(tmp_path, content), takes, False)] == texts


@pytest.mark.parametrize("separator", ";\t|")
@pytest.mark.parametrize("rest", ["", ";label"])
def test_names_may_have_commas_where_those_do_not_separate(tmp_path, separator, rest):
    content = f"Weight, kg;Size (w,h,d){rest}\n0,5;2{rest}\n".replace(";", separator)
    assert numbers(tmp_path, content) == [[0.5, 2]]
    remembered = Settings(feature_columns=["size (w,h,d)", "weight, kg"])
    with pytest.warns(UserWarning, match="row 2 is the header"):
        assert numbers(tmp_path, f"Parcels\n{content}", remembered=remembered) == [[2, 0.5]]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("names", ["P(a|b),x;y", '"x;y",a|b', '"Weight\n(kg)",b', '5" disks,b'])
def test_names_may_have_separators_quotes_and_line_breaks(tmp_path, names):
    assert numbers(tmp_path, f"{names},label\n1,2,a\n3,4,a\n") == [[1, 2], [3, 4]]


def test_texts_beside_file_names_need_the_run_or_an_option_to_choose(tmp_path):
    path = write(tmp_path, "file,text\nmail.eml,hi\n")
    assert read(path, None, False, Settings(input_kind="text")) == [(None, "hi", None)]
    assert read(path, None, False, text_column="text") == [(None, "hi", None)]
    with pytest.raises(lk.Error, match="text_column= or image_column="):
        read(path, None, False)


def test_a_word_among_numbers_is_pointed_out(tmp_path):
    path = write(tmp_path, "job,income,label\nnurse,1,a\n7,#DIV/0!,b\nclerk,2.5,a\n")
    with pytest.warns(UserWarning, match='row 3: "#DIV/0!" is no number.*"income"') as caught:
        assert read(path, "features", mixed=True)[0][1] == ["nurse", "1"]
    assert len(caught) == 1


@pytest.mark.parametrize("line", ["a,b " * 50, '"' + "a\n" * 100])
def test_too_long_a_row_is_refused_without_reading_it_whole(tmp_path, monkeypatch, line):
    path = write(tmp_path, "text,label\nshort,a\n" + line + line[1:] * 20_000)
    for module in ("table", "spreadsheets"):
        monkeypatch.setattr(f"layerknn.data.tables.{module}.MAX_ROW_LENGTH", 1_000)
    tracemalloc.start()
    with pytest.raises(lk.Error, match="row 3: it is over the limit"):
        read(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < path.stat().st_size / 5


def test_digits_that_parquet_declares_as_strings_stay_categories(tmp_path):
    columns = {"code": ["02", "7"], "kind": pd.Categorical(["1", "2"]), "n": [1, 2], "label": "a"}
    pd.DataFrame(columns).to_parquet(tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet", "features", mixed=True)[0][1] == ["02", "1", 1.0]


def features(path):
    return [value for _, value, _ in read(path, "features", False, mixed=True)]


def workbook(folder, rows, merged=()):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    for area in merged:
        book.active.merge_cells(area)
    book.save(folder / "a.xlsx")
    return folder / "a.xlsx"


def test_stored_numbers_are_independent_of_the_decimal_mark_of_texts(tmp_path):
    rows = [["x", "y"], [1.234, "0,5"], [2.5, "1,250"]]
    assert features(workbook(tmp_path, rows)) == [[1.234, 0.5], [2.5, 1.25]]
    assert features(workbook(tmp_path, rows[:2])) == [[1.234, 0.5]]
    assert features(write(tmp_path, '{"x": 1.234, "y": "0,5"}', "a.jsonl")) == [[1.234, "0,5"]]
    pd.DataFrame(rows[1:2], columns=rows[0]).to_parquet(tmp_path / "a.parquet")
    assert features(tmp_path / "a.parquet") == [[1.234, "0,5"]]
    with pytest.raises(lk.Error, match='row 2: "1,250" in column "y" may be a fraction'):
        features(workbook(tmp_path, rows[::2]))


@pytest.mark.parametrize(
    ("word", "cell", "value"),
    [("01.02.2024", "0,5", 0.5), ("v1.2", "0,5", 0.5), ("1,5 l", "1.234", 1.234)],
)
def test_dates_and_words_prove_no_decimal_mark(tmp_path, word, cell, value):
    assert features(write(tmp_path, f"a;b\n{word};{cell}\n")) == [[word, value]]


@pytest.mark.filterwarnings("ignore:.*left out the empty row")
def test_a_merged_cell_holds_for_its_rows(tmp_path):
    rows = [["text", "label"], [], ["one", "a"], ["two"], ["three", "b"], []]
    path = workbook(tmp_path, rows, ["A1:A2", "B1:B2", "B3:B4", "A5:A6", "B5:B6"])
    assert read(path) == [(None, "one", "a"), (None, "two", "a"), (None, "three", "b")]


@pytest.mark.parametrize("cell", ["=A2*2", "#REF!"])
def test_a_column_of_formulas_without_results_is_named(tmp_path, cell):
    with pytest.warns(UserWarning, match='column "y" has no value in any row.*formulas'):
        features(workbook(tmp_path, [["x", "y"], [1, cell], [2, cell]]))


FRAME = pd.DataFrame({"id": [100, 101, 102], "x": [1.5, 2, 3], "label": [0, 1, 0]})
PARQUETS = {
    "nullable": FRAME.convert_dtypes(),
    "categorical": FRAME.astype("category"),
    "decimals": FRAME.assign(x=FRAME["x"].map(lambda value: Decimal(f"{value:.4f}"))),
    "ids as a range": FRAME.drop(columns="id").set_axis(pd.RangeIndex(100, 103, name="id")),
    "named range": FRAME.rename_axis("row"),
    "index that is a column too": FRAME.set_index("id", drop=False),
}


@pytest.mark.parametrize("form", PARQUETS)
def test_parquet_as_pandas_saves_it_reads_like_a_clean_one(tmp_path, form):
    PARQUETS[form].to_parquet(tmp_path / "a.parquet")
    expected = [("100", [1.5], "0"), ("101", [2], "1"), ("102", [3], "0")]
    assert read(tmp_path / "a.parquet", "features", mixed=True) == expected


def test_parquet_gives_the_ids_and_features_that_runs_of_release_1_were_built_with(tmp_path):
    FRAME.astype(float).set_axis(pd.Index([5, 2, 9], name="age")).to_parquet(tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet", "features", mixed=True)[0] == ("100.0", [1.5, 5], "0.0")


def test_parquet_columns_keep_names_that_differ_only_in_case(tmp_path):
    columns = {"point": [{"a": [1], "b": 2}], "Label": "old", "text": "hi", "label": "new"}
    pd.DataFrame(columns).to_parquet(tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet") == [(None, "hi", "new")]


def test_only_nulls_are_gaps_among_parquets_strings(tmp_path):
    pd.DataFrame({"land": ["NA", "None", None]}).to_parquet(tmp_path / "a.parquet")
    assert str(features(tmp_path / "a.parquet")) == "[['NA'], ['None'], [nan]]"


def test_a_folder_of_parquet_files_is_called_so(tmp_path):
    FRAME.to_parquet(tmp_path / "a.parquet", partition_cols=["label"])
    with pytest.raises(lk.Error, match="a folder of Parquet files"):
        read(tmp_path / "a.parquet")


SPELLINGS = {
    "float32": (pa.array([0.1, 1, 1e-5, float("nan")], "f4"), ["0.1", "1.0", "1e-05", ""]),
    "float64": (pa.array([1e15, 1e16, -0.0]), ["1000000000000000.0", "1e+16", "-0.0"]),
    "uint64": (pa.array([2**64 - 1, None], pa.uint64()), ["18446744073709551615", ""]),
    "decimal": (pa.array([0, Decimal("1.1")], pa.decimal128(9, 7)), ["0.0000000", "1.1000000"]),
    "fraction": (pa.array([Decimal("-0.1")], pa.decimal128(2, 2)), ["-.10"]),
    "bool": (pa.array([True, None]), ["true", ""]),
    "date": (pa.array([19_000, None], pa.date32()), ["2022-01-08", ""]),
    "time": (pa.array([1_500], pa.time32("ms")), ["00:00:01.5"]),
    "timestamp": (pa.array([-1], pa.timestamp("ns")), ["1969-12-31 23:59:59.999999999"]),
    "duration": (pa.array([90], pa.duration("s")), ["90"]),
    "dictionary": (pa.array(["007", None]).dictionary_encode(), ["007", ""]),
    "null": (pa.array([None]), [""]),
    "no list": (pa.array([None], pa.list_(pa.int8())), [""]),
}


def parquet_cells(folder, column):
    pq.write_table(pa.table({"x": column}), folder / "a[1]*.parquet")
    return [cells[0] for _, cells in open_table(folder / "a[1]*.parquet", [])]


@pytest.mark.parametrize("kind", SPELLINGS)
def test_parquet_cells_are_spelt_as_stored_runs_have_them(tmp_path, kind):
    column, expected = SPELLINGS[kind]
    assert parquet_cells(tmp_path, column) == expected


@pytest.mark.skipif(not hasattr(time, "tzset"), reason="The zone cannot be set.")
@pytest.mark.parametrize("zone", ["UTC0", "IST-5:30"])
def test_a_parquet_time_is_spelt_in_its_own_zone(tmp_path, monkeypatch, zone):
    try:
        with monkeypatch.context() as patch:
            patch.setenv("TZ", zone)
            time.tzset()
            column = pa.array([1], pa.timestamp("s", "Europe/Paris"))
            assert parquet_cells(tmp_path, column) == ["1970-01-01 01:00:01+01"]
    finally:
        time.tzset()


@pytest.mark.parametrize("value", [[1], b"a", {"a": 1}])
def test_a_parquet_cell_without_a_text_is_refused(tmp_path, value):
    with pytest.raises(lk.Error, match='row 2: "x" holds a list, an object or bytes'):
        parquet_cells(tmp_path, pa.array([None, value]))


def test_parquet_is_written_frame_by_frame_in_the_types_of_the_first(tmp_path):
    frames = [
        pd.DataFrame({"id": [1], "p": [float("inf")], "note": [None], "prediction_set": [[]]}),
        pd.DataFrame({"id": [2], "p": [0.5], "note": ["é"], "prediction_set": [[3, 4]]}),
    ]
    writers.write(iter(frames), tmp_path / "out.parquet")
    assert pq.read_table(tmp_path / "out.parquet").to_pydict() == {
        "id": [1, 2],
        "p": [None, 0.5],
        "note": [None, "é"],
        "prediction_set": [[], [3, 4]],
    }


@pytest.mark.parametrize("content", ["0.5,1.5\n2,3\n", "4;7\n2;3\n", "EU,-1.5\nAS,3\n"])
def test_a_table_without_a_header_is_refused(tmp_path, content):
    with pytest.raises(lk.Error, match=r"row 1: .*no header"):
        features(write(tmp_path, content))


@pytest.mark.parametrize("header", ["0,1", "size,2024", ",0,1", "400,410,label"])
def test_names_may_be_numbers(tmp_path, header):
    row = {",0,1": "0,2,3", "400,410,label": "2,3,a"}.get(header, "2,3")
    assert numbers(tmp_path, f"{header}\n{row}\n") == [[2, 3]]


@pytest.mark.parametrize("title", ["Parcels", "Parcels, March", "Parcels;;", "2024\n"])
def test_a_title_above_an_unlabelled_table_is_left_out(tmp_path, title):
    with pytest.warns(UserWarning, match="is the header"):
        assert numbers(tmp_path, f"{title}\nx;y;z\n0,5;2;3\n1;2;3\n") == [[0.5, 2, 3], [1, 2, 3]]
    with pytest.warns(UserWarning, match="row 2 is the header"):
        assert features(workbook(tmp_path, [[title], ["x", "y"], [1, 2]])) == [[1, 2]]


def test_a_stray_cell_far_from_the_table_is_refused_but_a_far_format_is_not(tmp_path):
    book = openpyxl.load_workbook(path := workbook(tmp_path, [["x", "y"], [1, 2]]))
    book.active["P1048576"].number_format = "0.00"
    book.save(path)
    assert features(path) == [[1, 2]]
    book.active["P1048576"] = "x"
    book.save(path)
    with pytest.raises(lk.Error, match="row 1,048,576 and column P, with only 5"):
        features(path)


def test_a_folder_of_tables_is_one_table(tmp_path):
    write(tmp_path, "code,x,label\n12,1,a\n", "01.csv")
    write(tmp_path, "label;x;code\nb;2,5;07\n", "02.csv")
    found = read(tmp_path, None, mixed=True)
    assert found == [(None, ["12", 1.0], "a"), (None, ["07", 2.5], "b")]
    write(tmp_path, "code,x,label\n12,1,a\n12,1,\n", "03.csv")
    with pytest.raises(lk.Error, match=r"03\.csv, row 3: the label is empty"):
        read(tmp_path, None, mixed=True)


PIECES = [*"'=@-+ \t\r\n\",a1é\x01\x00😀", "\r\n", "<r>", "_x0041_ ", "NA"]


@pytest.mark.parametrize("suffix", writers.SUFFIXES)
@settings(max_examples=20, derandomize=True)
@given(st.lists(st.lists(st.sampled_from(PIECES), max_size=5).map("".join), max_size=12))
@pytest.mark.filterwarnings("ignore:.*text is empty")
def test_what_we_write_reads_back_as_data(tmp_path, suffix, texts):
    texts = [*texts, "<r>a\n&</r>", "long " * 6_000]
    frame = pd.DataFrame({"record": range(len(texts)), "prediction": 0, "text": texts})
    writers.write([frame.assign(label="=a")], path := tmp_path / f"a{suffix}")
    assert read(path) == [(None, text, "=a") for text in texts]
    assert path.read_bytes().startswith(b"\xef\xbb\xbf") == (suffix in (".csv", ".tsv"))


def test_other_peoples_apostrophes_are_text(tmp_path):
    assert read(write(tmp_path, "text,label\n'@ann',a\n")) == [(None, "'@ann'", "a")]


@pytest.mark.parametrize(
    ("name", "text"),
    [("a.xlsx", "a" * 32_768), ("a.xlsx", "_x0041_x0042_"), ("a.csv", "\ud83d")],
    ids=["long", "codes", "surrogate"],
)
def test_a_text_that_a_format_cannot_hold_is_refused(tmp_path, name, text):
    with pytest.raises(lk.Error, match=r"Write a \.(csv|jsonl) file instead"):
        writers.write([pd.DataFrame({"text": [text]}, dtype=object)], tmp_path / name)
    assert not list(tmp_path.iterdir())


def test_a_workbook_on_a_full_disk_is_refused_like_any_file(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("zipfile.ZipFile.write", full)
    with pytest.raises(lk.Error, match=r"Cannot write .*No space left"):
        writers.write([pd.DataFrame({"id": [1]})], tmp_path / "a.xlsx")


def test_digits_in_cells_of_text_are_numbers_only_among_numbers(tmp_path):
    assert features(workbook(tmp_path, [["x", "y"], ["7", "7"], ["8", 8]])) == [["7", 7], ["8", 8]]
