"""Fields that change what a box means are obeyed or refused. The image is 600 x 400."""

import csv
import json
import re
from functools import partial

import prompt_cases
import pytest

from freesam.errors import FreesamError

BOX = (10, 20, 30, 60)
IMAGE = {"id": 1, "file_name": "a.png", "width": 600, "height": 400}


@pytest.fixture
def read(tmp_path):
    return partial(prompt_cases.read, tmp_path, size=(600, 400))


def table(header, *rows):
    return {"p.csv": "\n".join([f"image,{header}", *(f"a.png,{row}" for row in rows)])}


def coco(**fields):
    return {"p.json": {"images": [IMAGE], "annotations": [{"id": 1, "image_id": 1, **fields}]}}


@pytest.mark.parametrize(
    "files",
    [
        table("bbox,box_format", "10 20 30 60,xyxy"),
        table("box,format", "10 20 20 40,XYWH"),
        table("x,y,w,h,bbox_format", "20,40,20,40,cxcywh"),
        table("x,y,width,height,prediction_type", "20,40,20,40,ObjectDetectionModel"),
        table("x,y,w,h,format", "20,40,20,40,YOLO"),
        table("x,y,w,h,origin", "20,40,20,40,Center"),
        table("x,y,w,h,origin,box_type", "10,20,20,40,top-left,tight"),
        table("bbox,anchor", "20 40 20 40,centre"),
        table("bbox,format", "10 20 30 60,pascal_voc"),
        table("bbox,bbox_type", "10 20 30 60,xyxy"),
        table("bbox,Coordinate Format", "10 20 30 60,xyxy"),
        table("box,image_size,normalized", "10 20 30 60,600x400,false"),
        table("box,image_size", "10 20 30 60,640"),
        {"p.json": [{"image": "a", "box": BOX, "image_shape": [400, 600, 3]}]},
        {"p.json": coco(bbox=[10, 20, 20, 40])["p.json"] | {"info": {"format": "yolo"}}},
        table("x1,y1,x2,y2,x3,y3,x4,y4", "20,20,30,40,20,60,10,40"),
        table("x0,y0,x1,y1,angle,format,unit", "10,20,30,60,0.0,png,px"),
        table("x0,y0,x1,y1,width,height", "10,20,30,60,20,40"),
        table("x0,y0,x1,y1,width,height", "10,20,30,60,600,400"),
        table("x0,y0,x1,y1,Image Width,Image Height", "10,20,30,60,600,400"),
        {"p.json": [{"image": "a", "box": {"x1": 20, "y1": 20, "x2": 30, "y2": 60, "x3": 10, "y3": 40}}]},
        coco(bbox=BOX, bbox_mode=0),
        coco(bbox=[10, 20, 20, 40], attributes={"rotation": 0.0}),
    ],
)
def test_obeyed(read, files):
    found = read(files)
    assert (found.boxes, found.problems) == ([BOX], [])


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        (table("x,y", "0.48,0.36"), "line 2: point 0.48,0.36 looks like normalized"),
        (table("bbox", "0.5 0.5 0.8 0.8"), "looks like normalized"),
        (coco(bbox=[0.1, 0.2, 0.3, 0.4]), "p.json annotation 1: box .* looks like normalized"),
        (table("width,height,x,y", "600,400,290,145"), "may be a point with the image's size"),
        (table("x0,y0,x1,y1,image_width,image_height", "10,20,300,400,1200,800"), "are for 1200 x 800"),
        (table("width,height,xmin,ymin,xmax,ymax", "1200,800,10,20,300,400"), "are for 1200 x 800"),
        (table("point_x,point_y,img_w,img_h", "10,20,1200,800"), "are for 1200 x 800"),
        ({"p.json": [{"image_id": "a", "bbox": BOX, "segmentation": {"size": [8, 9]}}]}, "are for 9 x 8"),
        (table("cx,cy,w,h,Angle (deg)", "20,40,20,40,30"), "its angledeg is 30"),
        (table("cx,cy,w,h,rotation_angle", "20,40,20,40,30"), "its rotationangle is 30"),
        (table("cx,cy,w,h,angle_in_radians", "20,40,20,40,1"), "its angleinradians is 1"),
        (table("box,format", "10 20 30 60,yxyx"), "'yxyx', and must be"),
        (table("x,y,w,h,origin", "10,20,20,40,bottom-left"), "'bottom-left', and must be"),
        (table("box,normalized", "0 0 1 1,True"), "its unit is normalized"),
        (table("box,image_size", "10 20 30 60,640x480"), "are for 640 x 480"),
        ({"p.json": [{"image": "a", "box": BOX, "orig_shape": [640, 640]}]}, "are for 640 x 640"),
        ({"p.json": [{"image": "a", "box": {"x": 1, "y": 2, "w": 3, "h": 4, "unit": "%"}}]}, "its unit is %"),
        (
            {"p.json": [{"image": "a", "type": "rectangle", "points": [[1, 2], [5, 6]]}]},
            "rectangle's corners",
        ),
        ({"a.txt": "0 0.5 0.5 0.2 0.2 -0.3"}, "-0.3 may be the box's angle"),
        (table("x,y,w,h,r", "20,40,20,40,0.5"), "its r is 0.5"),
        (coco(bbox=BOX, attributes={"rotation": 30}), "its rotation is 30"),
        (table("x,y,w,h,unit", "10,20,20,40,percent"), "its unit is percent"),
        (table("x,y,width,height,original_width", "10,20,20,40,600"), "percentages"),
        (table("x0,y0,x1,y1,box_format", "10,20,30,60,xywh"), "is xywh, but its columns are x0"),
        (table("bbox,bbox_mode", "10 20 30 60,XYXY_REL"), "'XYXY_REL', and must be"),
    ],
)
def test_refused(read, files, cause):
    found = read(files)
    assert not found.all and len(found.problems) == 1
    assert re.search(cause, found.problems[0])


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        (table("x (%),y (%)", "10,20"), "in pixels"),
        ({"p.json": coco(bbox=BOX)["p.json"] | {"bbox_format": "xyxy"}}, "its boxes are xyxy"),
        ({"p.json": coco(bbox=BOX)["p.json"] | {"info": {"bbox_format": "xyxy"}}}, "its boxes are xyxy"),
        (table("name,x,y", '"cat,1,2', "dog,1,2", '"cup",5,6'), "line 2: .*quote"),
        (table("x,y,note", '1,2,"big', "3,4,", '5,6,7"'), "line 2: .*quote"),
        ({"p.json": '```json\n{"image": "a.png", "box": [1, 2, 3, 4]}\n```'}, "before line 2"),
    ],
)
def test_the_file_is_refused(read, files, cause):
    with pytest.raises(FreesamError, match=cause):
        read(files)


@pytest.mark.parametrize("tag", ["rotation", "angle"])
def test_a_voc_objects_angle_is_refused(read, tag):
    sides = "<xmin>10</xmin><ymin>20</ymin><xmax>30</xmax><ymax>60</ymax>"
    text = f"<annotation><object><{tag}>{{}}</{tag}><bndbox>{sides}</bndbox></object></annotation>"
    assert read({"a.xml": text.format(0)}).boxes == [BOX]
    assert f"its {tag} is 30" in read({"a.xml": text.format(30)}).problems[0]


def test_thousands_that_do_not_fit_the_image_may_be_a_fraction(read):
    files = {"p.csv": "image;x0;y0;x1;y1\na.png;1,5;2;30;40\na.png;10;20;100.125;200\n"}
    found = read(files)
    assert found.boxes == [(1.5, 2, 30, 40)]
    assert "100.125 was read as thousands, but may be a fraction" in found.problems[0]
    assert read(files, size=(200_000, 400)).boxes[1] == (10, 20, 100125, 200)


def test_both_decimal_marks_settle_nothing(read):
    (problem,) = read({"p.csv": "image;x;y\na.png;1,5;2.5\na.png;100.125;9\n"}).problems
    assert "thousands or a fraction" in problem


@pytest.mark.parametrize("names", ["class,name", "category,label", "class_id,class", "class,class_name"])
def test_a_class_number_beside_its_name(read, names):
    found = read(table(f"xmin,ymin,xmax,ymax,confidence,{names}", "10,20,30,60,0.9,27,tie"))
    assert found.categories == {27: "tie"}
    assert (found.all[0].category_id, found.all[0].category) == (27, "tie")


def test_a_class_number_whose_name_is_in_another_row(read):
    found = read(table("x,y,class,name", "1,2,27,", "3,4,27,tie"))
    assert [(prompt.category_id, prompt.category) for prompt in found.all] == [(27, "tie")] * 2


def test_the_only_row_with_an_objects_category_may_be_a_bad_one(read):
    found = read(table("id,box,class", "1,1 2 3 4,", "1,2 3 4 5,cat", "2,1 2 3 4,dog"))
    assert [prompt.category for prompt in found.all] == ["cat", "dog"]
    assert "id 1 has another box" in found.problems[0]


def test_ids_that_a_spreadsheet_made_decimal(read):
    (prompt,) = read(table("id,x,y", "1.0,5,6", "1,7,8")).all
    assert (prompt.id, prompt.points) == (1, ((5, 6, 1), (7, 8, 1)))


@pytest.mark.parametrize(
    "cell", ["1 " * 200_000, "two\nlines, at least", "[[1, 2],\n [3, 4], [5, 6], [7, 8]]"]
)
def test_an_unknown_column_may_hold_anything(read, cell):
    limit = csv.field_size_limit()
    assert read(table("x0,y0,x1,y1,segmentation", f'10,20,30,60,"{cell}"')).boxes == [BOX]
    assert csv.field_size_limit() == limit


@pytest.mark.parametrize("gap", ["\n", ""])
def test_coco_with_a_record_on_each_line_is_not_json_lines(read, gap):
    one = json.dumps({"image_id": 1, "bbox": [10, 20, 20, 40]})
    text = f'{{"annotations":[{gap}{one},\n{one}\n],"images":[\n{json.dumps(IMAGE)}\n]}}\n'
    assert read({"p.json": text}).boxes == [BOX, BOX]


@pytest.mark.parametrize("lines", [("{good}", "oops"), ('{{"image": "a', "{good}"), ("{good}", "[1]")])
def test_a_bad_json_line_costs_only_itself(read, lines):
    found = read({"p.jsonl": "\n".join(lines).format(good=json.dumps({"image": "a", "box": BOX}))})
    assert found.boxes == [BOX] and len(found.problems) == 1


def test_a_stated_size_in_a_table_does_not_change_what_a_job_recorded(read):
    assert read(table("x0,y0,x1,y1,width,height", "10,20,30,60,600,400")).items[0].size is None
