import pytest

from demur.service.core.errors import DataError
from tests.training.data.test_sources import lay_out, listed, objects

EXPECTED = [("a b.png", "café"), ("c.png", "1")]


@pytest.fixture
def read(load, tmp_path):
    lay_out(tmp_path, "img/a b.png", "img/c.png", "img/d.png")

    def read(text, encoding="utf-8", **options):
        (tmp_path / "labels.csv").write_bytes(text.encode(encoding))
        return load(tmp_path / "labels.csv", **options)

    return read


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("path,label\nimg/a b.png,café\nimg/c.png,1\n", "utf-8"),
        ("img/a b.png,café\nimg/c.png,1", "utf-8-sig"),
        ("sep=;\r\nBild;Klasse\r\nimg\\a b.png;café\r\nimg\\c.png;1,0\r\n;\r\n", "cp1252"),
        ("Class Name\tFile\rcafe\u0301\timg/a b.png\r1.0\timg/c.png\r", "utf-16"),
        (
            'Our images,,\n\nnote, file, Label\n"x, y", "img/a b.png", café \n,img/c.png,1\n',
            "utf-8",
        ),
        (",file,kind\n0,img/a b.png,café\n1,img/c.png,1\n", "utf-8"),
        ("path,label\nimg/a b.png,café\npath,label\nimg/c.png,1\n", "utf-8"),
        ('"img/a b.png" café\nimg/c.png 1\n', "utf-8"),
    ],
)
def test_the_ways_that_people_save_a_table_read_alike(read, text, encoding):
    assert listed(read(text, encoding).train) == EXPECTED


def test_missing_files_and_labels_are_listed_and_are_no_header(read, capsys):
    dataset = read("img/gone.png,x\nimg/a b.png,café\nimg/d.png,#N/A\nimg/c.png,1\n")
    assert listed(dataset.train) == EXPECTED
    warning = capsys.readouterr().err
    assert "gone.png: No such file" in warning
    assert "d.png: It has no label" in warning


def test_columns_give_the_split_and_the_groups(read, tmp_path):
    text = "f,y1,y2,Split,patient\na b.png,u,x,train,7\nc.png,u,z,Test,8\nd.png,u,z,train,7\n"
    dataset = read(text, image_root=tmp_path / "img", label_column="y2", group_column="Patient")
    assert listed(dataset.test) == [("c.png", "z")]
    assert objects(dataset) == [["a b.png", "d.png"], ["c.png"]]


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("path,label\nc.png,1\n", {}, "--image-root"),
        ("", {}, "No row"),
        ('path,label\nimg/c.png,"1\nimg/d.png,2\nimg/a b.png,3', {}, "Is a quote open"),
        ("path,x,y,species\nimg/c.png,1,2,owl\n", {}, "--label-column"),
        ("path,size,kind\nimg/c.png,1,2\n", {}, "--label-column"),
        ("path,label\nimg/c.png,1\n", {"group_column": "lot"}, "no column 'lot'"),
        ("path,label,label\nimg/c.png,1,2\n", {}, "more than one column"),
        ("path,label\nimg/c.png,dog, big\n", {}, "line 2.*more cells"),
        ("path,label,split\nimg/c.png,1,extra\n", {}, "line 2: the split 'extra'"),
        ("PK\3\4\0\0", {}, "Save a spreadsheet as CSV"),
    ],
)
def test_an_ambiguous_table_is_explained(read, text, options, message):
    with pytest.raises(DataError, match=message):
        read(text, **options)
