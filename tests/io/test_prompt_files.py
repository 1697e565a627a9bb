import io
import json
import re
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from places import ROOT
from prompt_cases import write

from freesam.errors import FreesamError
from freesam.io.prompts import json_stream
from freesam.jobs.inputs.catalogue import Catalogue
from freesam.masks.records import Prompt

DOCS = (ROOT / "docs/prompts.md").read_text()


@pytest.fixture
def load(tmp_path):
    def load(content, images=("a.jpg", "sub/b.png"), name="boxes.csv"):
        for image in images:
            write(tmp_path / "images" / image, b"")
        if content is not None:
            write(tmp_path / name, content)
        with Catalogue([tmp_path / "images"], tmp_path / "out", tmp_path / name, None) as catalogue:
            return SimpleNamespace(
                items=list(catalogue),
                prompts={item.name: [replace(p, origin="") for p in item.prompts] for item in catalogue},
                problems=list(catalogue.problems()),
                warnings=list(catalogue.warnings()),
                header=catalogue.header,
            )

    return load


PLAIN = "image,x0,y0,x1,y1,category\na.jpg,10.5,20,1300,40,007\n"


@pytest.mark.parametrize(
    "content",
    [
        PLAIN,
        PLAIN.encode("utf-8-sig"),
        PLAIN.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
        "Boxes, May\n\n" + PLAIN.replace("\n", "\r,,,\r"),
        "sep=;\nImage; X Min ;Y_MIN;xmax;ymax;Class\nA.JPG; 10,5 ;20;1.300;40;007\n",
        'file,left,top,width,height,label\nC:\\data\\a.jpg,10.5,20,"1,289.5",20,007\n',
        "filename,width,height,class,xmin,ymin,xmax,ymax\n./a.jpg,2000,50,007,10.5,20,1300,40\n",
        "[Boxes]\n" + PLAIN,
        '{"image": "a.jpg", "box": [10.5, 20, 1300, 40], "name": "007"}\n{"image": "a", "box": []}',
        'image,bbox,name\na,"[10.5, 20, 1289.5, 20]",007\n',
        '{"Image": "a.jpg", "box": [10.5, 20, 1300, 40], "label": "007"}',
        '[{"image": "a.jpg", "box": {"x1": 10.5, "y1": 20, "x2": 1300, "y2": 40}, "name": "007"}]',
    ],
)
def test_files_as_people_save_them_give_the_same_prompt(load, content):
    found = load(content)
    assert found.prompts == {"a": [Prompt((10.5, 20, 1300, 40), category_id=1, category="007")]}
    assert not found.problems
    assert len(found.warnings) == 1 and "left out 1 image " in found.warnings[0]


@pytest.mark.parametrize("kind", ["csv", "jsonl"])
def test_the_documented_examples(load, kind):
    found = load(re.search(f"```{kind}\n(.*?)```", DOCS, re.DOTALL)[1])
    assert {name: [(p.box, p.points, p.category) for p in ps] for name, ps in found.prompts.items()} == {
        "a": [((10, 20, 200, 240), ((50, 60, 0),), "cat")],
        "sub/b": [(None, ((300, 120, 1),), "dog")],
    }
    assert found.header["categories"] == [{"id": 1, "name": "cat"}, {"id": 2, "name": "dog"}]


def test_bad_rows_get_the_documented_lines_and_the_rest_is_kept(load):
    rows = "a.jpg,1,2,3,4\na.jpg,30,20,10,40\na.jpg,nan,2,3,4\ngone.jpg,1,2,3,4\ngone.jpg,1,2,3,5\n"
    found = load("image,x0,y0,x1,y1\n" + rows)
    assert found.problems == re.search("```text\n(.*?)```", DOCS, re.DOTALL)[1].splitlines()
    assert found.items[0].prompts == (Prompt((1, 2, 3, 4), origin="boxes.csv line 2"),)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("image;x;y\na.jpg;1,234;5", "line 2: x is 1,234, which may be .* write 1234 or 1,2340"),
        ("image,x,y\na.jpg,1,5,2,5", "line 2: the header has 3 columns, and this row 5"),
        ("image,x,y\n", "left out 2 images"),
        ("image,x,y,w,h\na.jpg,1,2,0,4", "line 2: box 1,2,0,4 is empty"),
        ("image,x,y,w,h\na.jpg,1,2,inf,4", "line 2: w is infinite"),
        ("image,x,y,w,h\na.jpg,1,2,3", "line 2: h is missing"),
        ("image,x,y,w,h\na.jpg,.1,.2,.3,.4", "line 2: .*give pixels"),
        ("image,x,y,label\na.jpg,1,2,2", "line 2: the point's label is '2'"),
        ("image,x,y,label\na.jpg,1,2,0", "line 2: background points need"),
        (b"image,x,y,class\na.jpg,1,2,cr\xe8me", "line 2: .*save the file as UTF-8"),
        ("image,id,box\na.jpg,1,1 2 3 4\na.jpg,1,2 3 4 5", "line 3: id 1 has another box"),
        ('{"image": "a.jpg", "x": 1, "y": 2}\n{"image": "a.j', "line 2: not valid JSON"),
        ('[{"image": "a.jpg", "bbox": [1, NaN, 3, 4]}]', "entry 1: y is NaN"),
    ],
)
def test_a_bad_row_gets_one_line(load, content, cause):
    (problem,) = load(content).problems
    assert re.search(cause, problem)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "cannot read"),
        (" \n", "is empty"),
        (b"\x89PNG\r\n\x1a\n\0\0", "not a prompt file"),
        ('{"a": 1}', "not a prompt file"),
        ('{"images": []}', "no list of"),
        ('{"images": [\n{"id": 1, "file_na', "line 2: not valid JSON"),
        ("image,x,y,X\n", "two columns are named x"),
        ('image,x,y\n"a.jpg,1,2\na.jpg,3,4\n', "line 2: not valid CSV"),
    ],
)
def test_a_useless_file_is_refused(load, content, cause):
    with pytest.raises(FreesamError, match=cause):
        load(content)


def test_ambiguous_names_are_not_guessed(load):
    rows = "a.jpg,1,1\ny\\a.jpg,2,2\ntrain/b.jpg,3,3\nval/b.jpg,4,4\n"
    found = load("image,x,y\n" + rows, ("x/a.jpg", "y/a.jpg", "train/b.jpg"))
    assert found.prompts == {"train/b": [Prompt(points=((3, 3, 1),))], "y/a": [Prompt(points=((2, 2, 1),))]}
    assert ["may be" in found.problems[0], "both match" in found.problems[1], len(found.problems)] == [
        1,
        1,
        2,
    ]


def test_coco_annotations_keep_their_ids(load):
    header = {"info": {"year": 2017}, "categories": [{"id": 5, "name": "1e5", "supercategory": "=A1"}]}
    box = {"image_id": 9, "category_id": 5, "bbox": [1, 2, 3, 4]}
    annotations = [box | {"id": 17}, box | {"id": 3}, box | {"iscrowd": 1}, box | {"id": 4, "image_id": 8}]
    images = [{"id": 9, "file_name": "val/a.jpg", "width": 6, "height": 7}, {"id": "b", "file_name": "b.png"}]
    found = load({"annotations": annotations, "images": images, **header}, name="c.json")
    assert found.header == header
    described = [(item.image_id, item.file_name, item.size) for item in found.items]
    assert described == [(9, "val/a.jpg", (7, 6)), ("b", "b.png", None)]
    expected = [Prompt((1, 2, 4, 6), id=key, category_id=5, category="1e5") for key in (17, 3)]
    assert found.prompts == {"a": expected, "sub/b": []}
    assert found.warnings == ["c.json: skipped 1 crowd region (iscrowd)"]
    assert found.problems == ['c.json annotation 4: image_id 8 is not in the file\'s "images"']


def test_detection_results_find_their_image_by_number(load):
    found = load([{"image_id": 139, "category_id": 3, "bbox": [1, 2, 3, 4], "score": 0.5}], ["000139.jpg"])
    assert found.items[0].image_id == 139
    assert found.prompts == {"000139": [Prompt((1, 2, 4, 6), category_id=3, category="3", score=0.5)]}


def test_yolo_labels(load, tmp_path):
    write(tmp_path / "data.yaml", "names:\n  0: 007\n  1: no\n")
    write(tmp_path / "labels/sub/b.txt", "1 .5 .5 .5 .25 .9\n\n0 .1 .2 .3 .2 .2 .6\n0 50 50 10 10\n")
    write(tmp_path / "labels/other/a.txt", "0 .5 .5 .5 .5\n")
    found = load(None, name="labels")
    first = Prompt((0.25, 0.375, 0.75, 0.625), relative=True, category_id=1, category="no", score=0.9)
    second = Prompt((0.1, 0.2, 0.3, 0.6), relative=True, category_id=0, category="007")
    assert found.prompts == {"a": [], "sub/b": [first, second]}
    assert sorted(problem.partition(":")[0] for problem in found.problems) == [
        "other/a.txt",
        "sub/b.txt line 4",
    ]


SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.lists(SCALARS | st.dictionaries(st.text(), SCALARS, max_size=3)), st.integers(1, 40))
def test_streamed_json_is_the_same_wherever_it_is_cut(values, chunk):
    with mock.patch.object(json_stream, "_CHUNK", chunk):
        stream = json_stream.JsonStream(io.StringIO(json.dumps(values, indent=1)), "f")
        assert list(stream.elements()) == values
