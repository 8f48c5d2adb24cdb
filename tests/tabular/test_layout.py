"""Comment lines, and the notices about rows that may not be data."""

import pytest

from flexiq_mp.errors import CsvError

ANN = [{"name": "Ann", "city": "Oslo"}]


@pytest.fixture
def notices(save, records_of):
    def notices(text):
        reader, _, _ = records_of(save(text), keeps_blanks=False)
        return [notice.removeprefix(f"{reader.name}: ") for notice in reader.notices]

    return notices


@pytest.mark.parametrize(
    "comments",
    [
        "#\n",
        "#comment\n",
        "# Made on Monday, late\n",
        "# One, two, three, four\n#\n\n# a;b;c|d\n\n",
        '# He said,"stop\n#\n',
        "# padded by a spreadsheet,\n",
        "##INFO=<ID=DP,Number=1>\n",
        "\n  # indented\r\n",
        "# note\n" * 500,
        "# note\nStaff\n\n",
    ],
    ids=lambda text: text[:20],
)
@pytest.mark.parametrize("mark", ",;\t")
def test_comments_above_the_header_are_skipped(read, comments, mark):
    assert read(comments + "name,city\nAnn,Oslo\n".replace(",", mark)) == ANN


@pytest.mark.parametrize(
    ("text", "rows"),
    [
        ("#,name,city\n1,Ann,Oslo\n", [{"#": "1", **ANN[0]}]),
        ("# Staff\n#,name,city\nA,Ann,Oslo\n", [{"#": "A", **ANN[0]}]),
        ("##format=4\n#CHROM\tPOS\nchr1\t5\n", [{"#CHROM": "chr1", "POS": "5"}]),
        ("##format=4\n#CHROM\tPOS\n", []),
        ("# Run 3, cold\n# x,y\n1,2\n", [{"# x": "1", "y": "2"}]),
        ("# x, y\n1, 2\n", [{"# x": "1", "y": "2"}]),
        ("# angle\n1\n2\n", [{"# angle": "1"}, {"# angle": "2"}]),
        ("# Angles, all\nangle\n1\n", [{"angle": "1"}]),
        ("#,name\n#1,Ann\n#2,Bo\n", [{"#": "#1", "name": "Ann"}, {"#": "#2", "name": "Bo"}]),
        ("#year,5\nname,age\nAnn,7\n", [{"name": "Ann", "age": "7"}]),
        ("#id,score\nann,NA\nbo,3\n", [{"#id": "ann", "score": "NA"}, {"#id": "bo", "score": "3"}]),
        ("tag,n\n#tea,1\n", [{"tag": "#tea", "n": "1"}]),
        ('#,"full\nname"\n1,Ann\n', [{"#": "1", "full\nname": "Ann"}]),
        ("# only\n# comments\n", []),
    ],
)
def test_a_comment_with_the_tables_columns_may_be_the_header(read, text, rows):
    assert read(text) == rows


@pytest.mark.parametrize(
    "text",
    [
        "# source,payroll\nname,city\nAnn,Oslo\n",
        "#old,names\nname,age\nAnn,7\n",
        "#time,heat\n#s,K\n1,2\n",
        "# No header follows\n1,2\n3,4\n",
        "# These were all made on Monday, late\n1,2\n",
        "#tag\ntea\nrain\n",
    ],
)
def test_an_unclear_header_is_an_error(read, text):
    with pytest.raises(CsvError, match="skip_rows=1"):
        read(text)


def test_a_markdown_fence_is_no_row(read):
    assert read("```csv\nname,city\nAnn,Oslo\n```\n") == ANN


def test_comments_and_the_options(read):
    assert read("# a,b\nx,y\n", skip_rows=0) == [{"# a": "x", "b": "y"}]
    assert read("# Staff, all\nAnn,Oslo\n", header=["name", "city"]) == ANN
    assert read("#fff,white\nred,red\n", header=["a", "b"])[0] == {"a": "#fff", "b": "white"}


@pytest.mark.parametrize(
    ("text", "start"),
    [
        ("# a\n# b\nx,y\n1,2\n", "skipped 2 comment lines; the header is line 3."),
        ('x,y\n"a\nb",1\nTotal,1\n', "line 4 starts with 'Total'"),
        ("x,y,z\na,b,1\n,GRAND TOTAL:,1\n" + ",,\n" * 50 + "Source: us\n", "line 3 starts with"),
        ("x,y,z\na,b,1\nTotal sales,,1", "line 3 starts with 'Total sales'"),
        ("time,heat\ns,K\n1,2\n3,4\n", "line 2 has text where the rows below have numbers"),
        ("Sales,May\nland,sum\nPeru,5\n", "line 2 has text where the rows below have numbers"),
        ("name,cost,n\n,$,-\nAnn,1,2\n", "line 2 has text where the rows below have numbers"),
        ("Who,,Sums\nname,city,n\nAnn,Oslo,1\n", "skipped 1 title line; the header is line 2."),
        ("Ann,7\nBo,31\n", "line 1 has numbers like the row below"),
        ('x\ty\na\t"b\nc\td\n', "line 2 has a cell that starts with a quote"),
        ('x\ty\na\t"b\nc\td"\n', "line 2 starts a quoted cell that holds tabs and line ends"),
    ],
)
@pytest.mark.parametrize("cut_size", [3, 10_000])
def test_one_line_points_to_what_may_not_be_data(notices, monkeypatch, text, start, cut_size):
    monkeypatch.setattr("flexiq_mp._formats.files.text_reader.CHUNK_SIZE", cut_size)
    (notice,) = notices(text)
    assert notice.startswith(start)


@pytest.mark.parametrize(
    "text",
    [
        "film,stars\nUp,4\nTotal Recall,3\n",
        "kind,n\nTotal,4\nPart,3\n",
        "name,age\nAnn,n/a\nBo,31\n",
        "name,age\nAnn,\nBo,31\n",
        "land,2023\nPeru,5\n",
        'a\tb\n"x"\t5" disk\n',
    ],
)
def test_plain_tables_get_no_notice(notices, text):
    assert notices(text) == []
