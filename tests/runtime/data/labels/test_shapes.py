"""YOLO, Pascal VOC, CVAT's XML and LabelMe, in the layouts that their tools write."""

import json
from collections import Counter

import pytest

from rcd_runtime.data.check import check_data
from rcd_runtime.data.reading import read_data
from rcd_runtime.utils.errors import RCDError
from tests.runtime.data.exports import boxes, causes, write_text
from tests.runtime.data.layouts import write_folders, write_image, write_lines

SIZE = (200, 100)
NAMES = ["no", "007"]
PHOTOS = [("a", 0, "train"), ("b", 1, "train"), ("c", 1, "train"), ("d", 0, "val"), ("e", 1, "test")]
CORNERS = (20, 10, 60, 50)
YOLO_BOX = "0.2 0.3 0.2 0.4"
VOC_BOX = "<bndbox><xmin>20</xmin><ymin>10</ymin><xmax>60</xmax><ymax>50</ymax></bndbox>"
CVAT_BOX = 'xtl="20" ytl="10" xbr="60" ybr="50"'


def voc_text(*objects, filename="a.jpg"):
    found = "".join(f"<object><name>{name}</name>{shape}</object>" for name, shape in objects)
    size = "<size><width>200</width><height>100</height></size>"
    return f"<annotation><filename>{filename}</filename>{size}{found}</annotation>"


def labelme_text(*shapes, **fields):
    found = [{"label": name, "shape_type": kind, "points": points} for name, kind, points in shapes]
    return json.dumps({"shapes": found, "imagePath": "a.jpg", "imageWidth": 200, "imageHeight": 100} | fields)


def cvat_text(*images):
    return f"<annotations><version>1.1</version><meta><job/></meta>{''.join(images)}</annotations>"


def cvat_image(name, shapes, subset="default"):
    return f'<image name="{name}" subset="{subset}" width="200" height="100">{shapes}</image>'


def write_photos(root, image, label, text):
    for name, number, part in PHOTOS:
        write_image(root / image.format(name=name, part=part), SIZE)
        write_text(root / label.format(name=name, part=part), text(name, number))


def write_part_lists(root, path, line):
    for part in ("train", "val", "test"):
        write_lines(root / path.format(part), [line.format(name) for name, _, own in PHOTOS if own == part])


def yolo_text(name, number):
    return f"{number} {YOLO_BOX}\n"


def roboflow_yolo(root):
    write_photos(root, "{part}/images/{name}.jpg", "{part}/labels/{name}.txt", yolo_text)
    parts = [f"{part}: ../{part}/images" for part in ("train", "val", "test")]
    return write_lines(root / "data.yaml", [*parts, "nc: 2", f"names: {NAMES}"])


def ultralytics_with_lists(root):
    write_photos(root, "images/{name}.jpg", "labels/{name}.txt", yolo_text)
    write_part_lists(root, "fold_{}_3.txt", "./images/{}.jpg")
    parts = [f"{part}: fold_{part}_3.txt" for part in ("train", "val", "test")]
    return write_lines(root / "pets.yml", ["path: /content/pets", *parts, "names:", "  1: 007", "  0: no"])


def yolo_with_settings_elsewhere(root):
    write_photos(root, "pets/images/{part}/{name}.jpg", "pets/labels/{part}/{name}.txt", yolo_text)
    parts = [f"{part}: images/{part}" for part in ("train", "val", "test")]
    write_lines(root / "other.yaml", ["train: absent/images", "names: [car, bus]"])
    return write_lines(root / "data.yaml", ["path: pets", *parts, f"names: {NAMES}"])


def darknet(root):
    write_photos(root, "obj_{part}_data/{name}.jpg", "obj_{part}_data/{name}.txt", yolo_text)
    write_part_lists(root, "{}.txt", "data/obj/{}.jpg")
    return write_lines(root / "obj.names", NAMES)


def yolo_with_classes_txt(root):
    write_photos(root, "images/{part}/{name}.jpg", "labels/{part}/{name}.txt", yolo_text)
    return write_lines(root / "classes.txt", NAMES)


def voc(root):
    def text(name, number):
        # The name within the file is that of before a renaming, and is now another photo's.
        return voc_text((NAMES[number], VOC_BOX), filename="b.jpg")

    write_photos(root, "VOC/JPEGImages/{name}.jpg", "VOC/Annotations/{name}.xml", text)
    write_part_lists(root, "VOC/ImageSets/Main/{}.txt", "{}")
    write_lines(root / "VOC/ImageSets/Main/trainval.txt", "abcd")
    write_part_lists(root, "VOC/ImageSets/Main/no_{}.txt", "{} -1")
    for name, _, _ in PHOTOS:
        write_image(root / f"VOC/SegmentationClass/{name}.png", SIZE)
        write_image(root / f"VOC/SegmentationObject/{name}.png", SIZE)
    return root / "VOC"


def labelme(root):
    def text(name, number):
        return labelme_text((NAMES[number], "rectangle", [[60, 10], [20, 50]]), imagePath=f"..\\x\\{name}.jpg")

    write_photos(root, "{part}/{name}.jpg", "{part}/{name}.json", text)
    return root


def cvat(root):
    images = []
    for name, number, part in PHOTOS:
        write_image(root / "images" / part.title() / f"{name}.jpg", SIZE)
        images.append(cvat_image(f"{name}.jpg", f'<box label="{NAMES[number]}" {CVAT_BOX}/>', part.title()))
    return write_text(root / "annotations.xml", cvat_text(*images))


YOLO_LAYOUTS = [roboflow_yolo, ultralytics_with_lists, yolo_with_settings_elsewhere, darknet, yolo_with_classes_txt]


@pytest.mark.parametrize("on_windows", [False, True])
@pytest.mark.parametrize("write", [*YOLO_LAYOUTS, voc, labelme, cvat])
def test_an_export_gives_its_classes_boxes_and_parts(tmp_path, write, on_windows):
    data = write(tmp_path)
    for file in (path for path in tmp_path.rglob("*.*") if on_windows and path.suffix not in (".jpg", ".png")):
        file.write_bytes(f"{file.read_text()}\n\n".replace("\n", "\r\n").encode("utf-8-sig"))
    for given in (data, tmp_path):
        catalogue = read_data(given)
        assert boxes(catalogue) == [(f"{name}.jpg", NAMES[number], *CORNERS) for name, number, _ in PHOTOS]
        assert {entry.path[-5]: entry.part for entry in catalogue.entries} == {name: part for name, _, part in PHOTOS}
        assert (causes(catalogue), catalogue.notes) == ({}, [])
        assert read_data(catalogue.source).entries == catalogue.entries
    assert check_data(data).left_out == []


@pytest.mark.parametrize(
    ("write", "inner", "names"),
    [
        (roboflow_yolo, "train", "abc"),
        (roboflow_yolo, "val/labels", "d"),
        (roboflow_yolo, "test/labels/e.txt", "e"),
        (voc, "VOC/Annotations", "abcde"),
        (voc, "VOC/Annotations/c.xml", "c"),
        (labelme, "train/a.json", "a"),
    ],
)
def test_a_folder_or_a_file_within_an_export_is_read_alone(tmp_path, write, inner, names):
    write(tmp_path)
    catalogue = read_data(tmp_path / inner)
    assert boxes(catalogue) == [(f"{name}.jpg", NAMES[at], *CORNERS) for name, at, _ in PHOTOS if name in names]
    assert not catalogue.has_parts


def test_yolo_rows_are_used_or_counted(tmp_path):
    write_image(tmp_path / "images/a.jpg", SIZE)
    write_lines(tmp_path / "classes.txt", ["box", "segment", "oriented"])
    used = [f"0 {YOLO_BOX}", "1 0.1 0.2 0.5 0.3 0.2 0.6", "2 0.5 0.1 0.6 0.3 0.5 0.5 0.4 0.3"]
    write_lines(tmp_path / "labels/a.txt", [*used, f"0 {YOLO_BOX} 0.9", "0 20 10 60 50", "0 0.5 0.5", "see me"])
    write_lines(tmp_path / "labels/gone.txt", used)
    catalogue = read_data(tmp_path)
    assert [each[1:] for each in boxes(catalogue)] == [
        ("box", *CORNERS),
        ("oriented", 80, 10, 120, 50),
        ("segment", 20, 20, 100, 60),
    ]
    assert causes(catalogue) == {
        "that end in a confidence, as predictions do": 1,
        "whose numbers are no shares of the image": 1,
        "that are damaged": 2,
        "whose image is missing": 3,
    }


def test_keypoints_are_no_polygon(tmp_path):
    write_image(tmp_path / "a.jpg", SIZE)
    write_lines(tmp_path / "a.txt", [f"0 {YOLO_BOX} 0.9 0.9"])
    write_lines(tmp_path / "data.yaml", ["kpt_shape: [1, 2]", "names: [cat]"])
    assert boxes(read_data(tmp_path)) == [("a.jpg", "cat", *CORNERS)]


def test_cvat_shapes_are_used_or_counted(tmp_path):
    write_image(tmp_path / "a.jpg", SIZE)
    shapes = [
        '<box label="turned" xtl="60" ytl="40" xbr="140" ybr="60" rotation="90">'
        '<attribute name="sex">male</attribute></box>',
        '<polygon label="polygon" points="10,20;50,30;20,60"/>',
        '<mask label="mask" rle="1, 2" left="20" top="10" width="40" height="40"/>',
        '<ellipse label="ellipse" cx="100" cy="50" rx="30" ry="10" rotation="90"/>',
        '<points label="nose" points="1,1"/><hologram label="new"/><box label="torn" xtl="1"/><tag label="night"/>',
    ]
    track = f'<track label="car"><box frame="0" {CVAT_BOX}/><box frame="1" {CVAT_BOX}/></track>'
    file = write_text(tmp_path / "annotations.xml", cvat_text(cvat_image("a.jpg", "".join(shapes)), track))
    catalogue = read_data(file)
    assert [each[1:] for each in boxes(catalogue)] == [
        ("ellipse", 90, 20, 110, 80),
        ("mask", *CORNERS),
        ("polygon", 10, 20, 50, 60),
        ("turned", 90, 10, 110, 90),
    ]
    assert causes(catalogue) == {
        "of the unread kind 'points'": 1,
        "of the unread kind 'hologram'": 1,
        "of the unread kind 'track'": 2,
        "that are damaged": 1,
        "of whole images, which --columns box=none takes in the place of the shapes,": 1,
    }
    assert "Ignored 'rle', 'sex'" in catalogue.understood[0]
    assert read_data(file, "box=none").class_names() == ["night"]
    assert read_data(file, "label=sex").class_names() == ["male"]


@pytest.mark.parametrize(("text", "message"), [("", "is empty"), ("<annotations><ima", "is not valid XML")])
def test_damaged_xml_is_named(tmp_path, text, message):
    write_text(cvat(tmp_path), text)
    with pytest.raises(RCDError, match=f"annotations.xml {message}"):
        read_data(tmp_path)


def test_voc_objects_are_used_or_counted(tmp_path):
    turned = "<attributes><attribute><name>rotation</name><value>45</value></attribute></attributes>"
    polygon = "".join(f"<pt><x>{x}</x><y>{y}</y></pt>" for x, y in [(10, 20), (50, 30), (20, 60)])
    objects = [("turned", VOC_BOX + turned), ("polygon", f"<polygon>{polygon}</polygon>")]
    objects += [("other", "<robndbox><cx>1</cx></robndbox>"), ("torn", VOC_BOX.replace("60", "5"))]
    for name, text in {"a": voc_text(*objects), "b": "<annotation><obj", "c": ""}.items():
        write_image(tmp_path / f"{name}.jpg", SIZE)
        write_text(tmp_path / f"{name}.xml", text)
    catalogue = read_data(tmp_path)
    assert [each[1:] for each in boxes(catalogue)] == [("polygon", 10, 20, 50, 60), ("turned", 12, 2, 68, 58)]
    assert causes(catalogue) == {
        "of the unread kind 'robndbox'": 1,
        "that are damaged": 1,
        "whose file is damaged, which count as one a file,": 2,
    }


def test_labelme_shapes_are_used_or_counted_and_flags_label_whole_images(tmp_path):
    write_image(tmp_path / "a.jpg", SIZE)
    triangle = [[10, 20], [50, 30], [20, 60]]
    shapes = [("disc", "circle", [[50, 50], [53, 54]]), ("wedge", "polygon", triangle), ("x", "linestrip", triangle)]
    write_text(tmp_path / "a.json", labelme_text(*shapes, ("__ignore__", "polygon", triangle)))
    catalogue = read_data(tmp_path)
    assert [each[1:] for each in boxes(catalogue)] == [("disc", 45, 45, 55, 55), ("wedge", 10, 20, 50, 60)]
    assert causes(catalogue) == {"of the unread kind 'linestrip'": 1, "that are marked as deleted or to be ignored": 1}
    write_text(tmp_path / "a.json", labelme_text(flags={"cat": False, "dog": True}))
    assert [(entry.label, entry.box) for entry in read_data(tmp_path).entries] == [("dog", None)]


def test_images_that_no_list_names_are_left_out_unless_the_parts_are_ignored(tmp_path):
    voc(tmp_path)
    for name in ("train", "trainval"):
        write_lines(tmp_path / f"VOC/ImageSets/Main/{name}.txt", "ab")
    assert causes(read_data(tmp_path)) == {"of images that are in no part, which --columns part=none takes too,": 1}
    assert Counter(entry.part for entry in read_data(tmp_path, "part=none").entries) == {"train": 5}


def test_images_of_one_name_keep_their_own_labels(tmp_path):
    for number, site in enumerate(("north", "south")):
        write_image(tmp_path / f"photos/{site}/1.jpg", SIZE)
        write_image(tmp_path / f"labels/{site}/1.png", SIZE)
        write_text(tmp_path / f"labels/{site}/1.xml", voc_text((site, VOC_BOX)))
        assert [e.path for e in read_data(tmp_path).entries][number] == str(tmp_path / f"photos/{site}/1.jpg")


def test_class_folders_stay_the_classes_if_their_boxes_have_only_one(tmp_path):
    write_photos(tmp_path, "kind {name}/1.jpg", "kind {name}/1.xml", lambda *_: voc_text(("animal", VOC_BOX)))
    catalogue = read_data(tmp_path)
    assert catalogue.class_names() == [f"kind {name}" for name in "abcde"]
    assert "For its boxes, pass --columns" in " ".join(catalogue.notes)
    assert read_data(tmp_path, {"images": str(tmp_path)}).class_names() == ["animal"]


def test_an_export_beside_a_larger_folder_of_other_images_is_still_read(tmp_path):
    voc(tmp_path)
    write_folders(tmp_path, {"samples": 20})
    assert read_data(tmp_path).class_names() == sorted(NAMES)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("names: [cat]", "e.txt, line 1: there is no class 1"),
        ("names: [cat", "not valid YAML"),
        ("names: [[cat], dog]", "'names' must list"),
        ("epochs: 3", "lists no class names"),
        ("names: " + "[" * 600, "nested more deeply"),
        ("names: [a]\n" + "#" * 10**6, "limit of 1 MB"),
    ],
    ids=lambda text: text[:16],
)
def test_a_mistake_in_data_yaml_is_named(tmp_path, text, message):
    with pytest.raises(RCDError, match=message):
        read_data(write_text(roboflow_yolo(tmp_path), text))
