"""`--format yolo-dataset`: its classes, splits and links."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import supervision
import yaml
from flat_scenes import BOXES, GREEN, PIXELS, TOY
from job_cases import counts, files_in
from PIL import Image
from prompt_cases import write

import freesam

pytestmark = pytest.mark.usefixtures("toy")


def save(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(PIXELS).save(name)


def run(images="in", output="out", **options):
    prompts = {} if "prompts" in options else {"box": BOXES}
    return freesam.segment(images, output, format="yolo-dataset", **TOY | prompts | options)


def listed(kind="images"):
    return sorted(f"{path.parent.name}/{path.name}" for path in Path("out", kind).glob("*/*"))


def settings():
    return yaml.safe_load(Path("out/data.yaml").read_text())


def test_supervision_loads_it_with_its_classes_negatives_and_cleaned_masks():
    save("in/train/a.png", "in/train/sub/empty.png", "in/valid/b.png")
    rows = ["image,x0,y0,x1,y1,category_id", "a.png,8,8,48,48,90", "a.png,40,56,80,88,3", "empty.png,,,,,"]
    Path("boxes.csv").write_text("\n".join([*rows, "b.png,40,56,80,88,90"]))
    assert counts(run(prompts="boxes.csv", class_names={90: "no", 3: "café", 7: "007"})) == (3, 0, 0)
    assert settings() == {
        "train": "images/train",
        "val": "images/val",
        "names": {0: "café", 1: "007", 2: "no"},
    }
    assert listed() == ["train/a.png", "train/sub_empty.png", "val/b.png"]
    assert os.readlink("out/images/val/b.png") == os.path.realpath("in/valid/b.png")
    dataset = supervision.DetectionDataset.from_yolo("out/images/train", "out/labels/train", "out/data.yaml")
    (_, _, found), (_, _, none) = dataset
    assert found.class_id.tolist() == [2, 0] and len(none) == 0
    np.testing.assert_array_equal(found.mask, [np.pad(np.ones((40, 40), bool), (8, 48)), GREEN])
    with pytest.raises(freesam.FreesamError, match="no name for category 90"):
        run(prompts="boxes.csv", class_names=list("abcd"))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("n.txt", "\npen\n"),
        ("n.yaml", "names: {1: pen}"),
        ("n.json", {"annotations": [], "categories": [{"id": 1, "name": "pen"}]}),
    ],
)
def test_class_names_come_from_a_file(name, content):
    save("in/a.png")
    write(Path(name), content)
    Path("boxes.csv").write_text("image,x0,y0,x1,y1,category_id\na.png,8,8,48,48,1")
    run(prompts="boxes.csv", class_names=name)
    assert settings() == {"train": "images/train", "val": "images/train", "names": {0: "pen"}}


def test_the_splits_of_a_data_yaml_are_kept():
    save("in/images/one/a.png", "in/images/two/a.png", "in/images/two/b.png")
    write(Path("in/labels/one/a.txt"), "0 0.3 0.3 0.4 0.4")
    write(Path("in/held.txt"), "./images/two/b.png\n")
    write(Path("in/data.yaml"), "train: images/two\nval: [images/one]\ntest: held.txt\nnames: [cup]")
    run(prompts="in/data.yaml")
    assert listed("labels") == ["test/two_b.txt", "train/two_a.txt", "val/one_a.txt"]


def test_a_drawn_split_is_never_empty_and_an_image_is_never_in_two():
    def write_dataset(output, numbers):
        save(*(names := [f"val2017/{number}.png" for number in numbers]))
        freesam.write_masks(dict.fromkeys(names, GREEN[None]), output, format="yolo-dataset")

    write_dataset("out", range(30))
    drawn = [int(name[4:-4]) for name in listed() if name.startswith("val")]
    assert 2 <= len(drawn) <= 10
    shutil.rmtree("out")
    shutil.rmtree("val2017")
    save(*(f"val2017/{number}.png" for number in drawn[:2]))
    run("val2017", class_names="cup")
    assert [name.split("/")[0] for name in listed()] == ["train", "val"] and settings()["names"] == {0: "cup"}
    save(f"val2017/{min(set(range(30)) - set(drawn))}.png")  # which takes the place of the one in train
    run("val2017", class_names="cup")
    assert [name.split("/")[0] for name in listed()] == ["train", "val", "val"] and len(listed("labels")) == 3


@pytest.mark.parametrize(
    ("rows", "count"),
    [
        (["a.png,8,8,48,48,0.9"], 2),
        (["a.png,8,8,48,48,"], 1),
        (["a.png,8,8,48,48,0.9", "bb.png,8,8,48,48,0.9"], 1),
    ],
)
def test_an_image_without_detections_is_a_negative_unless_it_may_be_unlabelled(rows, count):
    save("in/a.png", "in/b.png")
    Path("boxes.csv").write_text("\n".join(["image,x0,y0,x1,y1,score", *rows]))
    assert run(prompts="boxes.csv").done == len(listed("labels")) == count


def test_what_a_trainer_would_read_otherwise_is_copied():
    save("in/plain.jpg", "in/tail.jpg", "in/scan.tif")
    Path("in/tail.jpg").write_bytes(Path("in/tail.jpg").read_bytes() + b"more")
    exif = Image.Exif()
    exif[274] = 5
    Image.fromarray(PIXELS).save("in/turned.png", exif=exif)
    Image.fromarray(PIXELS[..., 0].astype("u2") * 9).save("in/deep.png")
    run(val_fraction=0)
    links = {path.name: path.is_symlink() for path in Path("out/images/train").iterdir()}
    assert links == {"plain.jpg": True} | dict.fromkeys(
        ["tail.jpg", "scan.png", "turned.png", "deep.png"], False
    )
    for name in ("turned.png", "deep.png"):
        np.testing.assert_array_equal(
            Image.open(f"out/images/train/{name}"), freesam.read_image(f"in/{name}")
        )


def test_links_are_resumed_repaired_and_deleted_but_never_their_targets():
    save("in/a.png")
    link, before = Path("out/images/train/a.png"), files_in("in")
    assert [counts(run()) for _ in range(2)] == [(1, 0, 0), (0, 1, 0)]
    link.unlink()
    assert counts(run()) == (1, 0, 0) and link.is_symlink()
    link.unlink()
    link.symlink_to(os.path.abspath(shutil.copy("in/a.png", "mine.png")))
    assert "has changed since" in run().errors[0]
    link.unlink()
    run()
    freesam.segment("out/images", "out", box=BOXES, format="yolo", overwrite=True, **TOY)
    assert link.exists()  # it was that job's input
    run(output="other")
    freesam.segment("in", "other", box=BOXES, format="yolo", overwrite=True, **TOY)
    assert list(files_in("other")) == ["a.txt"] and files_in("in") == before


def test_an_image_that_filtering_makes_a_negative_is_named(caplog):
    save("in/train/a.png", "in/valid/b.png")
    assert counts(run(pred_iou_thresh=88)) == (2, 0, 0)
    assert "a.png: every mask was filtered out, so it is a negative example" in caplog.text
