import base64
import io
import json
import pickle
import tarfile
import zipfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps
from shards.test_pack_support import (
    HEIGHT,
    LESION,
    WIDTH,
    class_folders,
    contents,
    each,
    encoded,
    findings,
    jpeg,
    picture,
    tar_of,
    write,
)

from leafgrid.errors import UserError
from leafgrid.shards.ensure import ensure_packed
from leafgrid.shards.pack import PackOptions
from leafgrid.shards.sources import yolo
from leafgrid.shards.sources.records import BadLabel

NAMES = ("rust", "叶 斑")
YOLO_LESION = "0.25 0.25 0.25 0.25"


@pytest.fixture
def read(tmp_path, monkeypatch):
    """Packs files with the splits that they come with."""
    monkeypatch.setenv("LEAFGRID_CACHE", str(tmp_path / "cache"))

    def read(files, entry="", **options):
        return ensure_packed(write(tmp_path / "source", files) / entry, PackOptions(**options), whole=True)

    return read


def split_of(n):
    return "train" if n < 4 else "val"


def voc(*boxes, size=(WIDTH, HEIGHT)):
    corners = "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>"
    objects = "".join(f"\n<object><name>{n}</name><bndbox>{corners.format(*b)}</bndbox></object>" for n, b in boxes)
    stated = "<size><width>{}</width><height>{}</height></size>".format(*size)
    return f"<annotation><filename>renamed.jpg</filename>{stated}{objects}</annotation>"


def labelme(label, points, **fields):
    return {"shapes": [{"label": label, "points": points}], "imagePath": "..\\elsewhere\\x.jpg", **fields}


def coco(numbers, bbox=(8, 6, 16, 12)):
    return {
        "images": [{"id": n, "file_name": f"{n}.jpg", "width": WIDTH, "height": HEIGHT} for n in numbers],
        "annotations": [{"id": n, "image_id": n, "category_id": 7 + n % 2, "bbox": bbox} for n in numbers],
        "categories": [{"id": 8, "name": NAMES[1]}, {"id": 7, "name": NAMES[0]}],
    }


def six(make):
    return {name: content for n in range(6) for name, content in make(n).items()}


DETECTION = {
    "roboflow": six(
        lambda n: {
            f"{('train', 'valid')[n > 3]}/images/{n}_JPG.rf.1.jpg": jpeg(n),
            f"{('train', 'valid')[n > 3]}/labels/{n}_JPG.rf.1.txt": f"{n % 2} {YOLO_LESION}",
            "data.yaml": f"train: ../train/images\nval: ../valid/images\ntest: ../test/images\nnames: {list(NAMES)}",
        }
    ),
    "yolo with folders named by the yaml, and polygons": six(
        lambda n: {
            f"images/{'ab'[n > 3]}/{n % 4}.JPG": jpeg(n),
            f"labels/{'ab'[n > 3]}/{n % 4}.txt": f"\ufeff{n % 2} .125 .125 .375 .2 .2 .375\r\n\r\n",
            "leaves.yml": f"train: C:\\me\\images\\a\nval: [images/b]\nnames:\n  0: {NAMES[0]}\n  1: {NAMES[1]}",
        }
    ),
    "darknet": six(
        lambda n: {
            f"obj/{n}.jpg": jpeg(n),
            f"obj/{n}.txt": f"{n % 2}\t{YOLO_LESION}",
            "classes.txt": "\ufeff" + "\r\n".join(NAMES),
            "train.txt": "\n".join(f"data/obj/{k}.jpg" for k in range(4)),
            "valid.txt": "data/obj/4.jpg\ndata/obj/5.jpg",
        }
    ),
    "coco": six(lambda n: {f"{split_of(n)}2017/{n}.jpg": jpeg(n)})
    | {"annotations/instances_train2017.json": coco(range(4)), "annotations/instances_val2017.json": coco([4, 5])},
    "voc": six(
        lambda n: {
            f"JPEGImages/{n}.jpg": jpeg(n),
            f"SegmentationClass/{n}.png": b"a mask",
            f"Annotations/{n}.xml": voc((NAMES[n % 2], LESION)),
            "ImageSets/Main/trainval.txt": "0\n1\n2\n3\n4\n5\n",
            "ImageSets/Main/val.txt": "4\r\n5",
        }
    ),
    "labelme with embedded photos": six(
        lambda n: {
            f"{split_of(n)}/{n}.json": labelme(
                NAMES[n % 2], [[24, 6], [8, 9], [9, 18]], imageData=base64.b64encode(jpeg(n)).decode()
            )
        }
    ),
    "a table of boxes": six(lambda n: {f"{n}.jpg": jpeg(n)})
    | {
        "boxes.csv": "filename,class,xmin,ymin,xmax,ymax,split\n"
        + "".join(f"{n}.jpg,{NAMES[n % 2]},8,6,24,18,{split_of(n)}\n" for n in range(6))
    },
}


def table(header, row, end="\n"):
    return six(lambda n: {f"images/id{n}.jpg": jpeg(n)}) | {"labels.csv": end.join([header, *map(row, range(6))])}


def shards(members, suffix=".tar", mode="w"):
    samples = [{f"s{n}.{kind}": data for kind, data in {"jpg": jpeg(n), **members(n)}.items()} for n in range(6)]
    parts = {"train": samples[:4], "val": samples[4:]}
    return {
        f"leaf-{split}-000{suffix}": tar_of({k: v for sample in part for k, v in sample.items()}, mode)
        for split, part in parts.items()
    }


class Trap:
    def __reduce__(self):
        return pytest.fail, ("A member was unpickled.",)


CLASSIFICATION = {
    "splits above": six(lambda n: {f"set/set/{('Training', 'validation')[n > 3]}/{NAMES[n % 2]}/{n}.JPEG": jpeg(n)}),
    "splits below": six(lambda n: {f"{NAMES[n % 2]}/{split_of(n)}/{n}.png": jpeg(n), "__MACOSX/x/._0.jpg": "junk"}),
    "subfolders": six(lambda n: {f"{split_of(n)}/{NAMES[n % 2]}/day {n}/0.jpg": jpeg(n)}),
    "table": table("image,label,split", lambda n: f"id{n}.jpg,{NAMES[n % 2]},{split_of(n)}"),
    "spreadsheet": table(
        "\ufeffSurvey 2024;;\r\n;;\r\nDisease ;Set;File", lambda n: f"{NAMES[n % 2]} ;{split_of(n)};ID{n}\r\n;;", "\r\n"
    ),
    "one-hot": table(f"id,{NAMES[0]},{NAMES[1]},split", lambda n: f"id{n},{1 - n % 2},{n % 2}.0,{split_of(n)}"),
    "shards with numbers": shards(lambda n: {"cls": b"%d" % (n % 2), "pkl": pickle.dumps(Trap())})
    | {"classes.txt": "\n".join(NAMES)},
    "compressed shards": shards(lambda n: {"json": json.dumps({"label": NAMES[n % 2]}).encode()}, ".tar.gz", "w:gz"),
}


@pytest.mark.parametrize("layout", DETECTION)
def test_every_detection_layout_gives_the_same_set(read, layout):
    samples = contents(read(DETECTION[layout])).values()
    assert {s["jpeg"]: (s["split"], s["boxes"]) for s in samples} == {
        jpeg(n): (split_of(n), [(NAMES[n % 2], LESION)]) for n in range(6)
    }


@pytest.mark.parametrize("layout", CLASSIFICATION)
def test_every_classification_layout_gives_the_same_set(read, layout):
    samples = contents(read(CLASSIFICATION[layout])).values()
    assert {s["jpeg"]: (s["split"], s["label"]) for s in samples} == {
        jpeg(n): (split_of(n), NAMES[n % 2]) for n in range(6)
    }


def zip_of(files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def link_tar(target):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        member = tarfile.TarInfo("rust/0.jpg")
        member.type, member.linkname = tarfile.SYMTYPE, target
        tar.addfile(member)
    return buffer.getvalue()


@pytest.mark.parametrize(("name", "archive"), [("a.zip", zip_of), ("a.tgz", lambda files: tar_of(files, "w:gz"))])
def test_an_archive_gives_what_its_folder_gives(read, name, archive):
    files = {f"top/{k}": v if isinstance(v, bytes) else v.encode() for k, v in DETECTION["darknet"].items()}
    assert read({name: archive(files)}, name).manifest.fingerprint == read(files, "top").manifest.fingerprint


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.zip", zip_of(class_folders([0, 1]) | {"../escaped.jpg": b"x"}), "outside"),
        ("a.zip", zip_of({"rust\\..\\..\\escaped.jpg": b"x"}), "outside"),
        ("a.tar", tar_of({"../escaped.jpg": b"x"}), "outside"),
        ("a.tar", link_tar("../../escaped.jpg"), "outside"),
        ("a.tar", link_tar("missing.jpg"), "not found"),
        ("a.zip", zip_of(class_folders([0, 1]))[:-50], "cannot be unpacked"),
        ("a.tar", tar_of({"0.cls": b"0", "0.jpg": bytes(512), "1.cls": b"1"})[:2048], "breaks off"),
    ],
    ids=range(7),
)
def test_an_escaping_or_cut_archive_is_refused(read, tmp_path, name, content, message):
    with pytest.raises(UserError, match=rf"{name}.*{message}"):
        read({name: content}, name)
    assert not list(tmp_path.rglob("escaped.jpg"))


def test_an_ambiguous_source_names_the_choices(read):
    files = DETECTION["darknet"] | {"all.json": coco(range(6))}
    with pytest.raises(UserError, match=r"--layout yolo(.|\n)*--layout coco"):
        read(files)
    assert read(files, layout="coco").manifest.layouts == read(files, "all.json").manifest.layouts == ["coco"]


def test_a_table_may_agree_with_the_folders_but_not_contradict_them(read):
    def listing(label):
        return {"list.csv": "file,label,orchard\n" + "".join(f"{n}.jpg,{label(n)},o{n // 3}\n" for n in range(6))}

    assert each(read(class_folders(range(6)) | listing(lambda n: n % 2)), "tags")["rust/4.jpg"] == {"orchard": "o1"}
    with pytest.raises(UserError, match=r"--layout csv(.|\n)*--layout folders"):
        read(listing(lambda n: n // 2))


@pytest.mark.parametrize(
    ("cells", "classes"),
    [
        (["scab", "rust", "scab rust", "rust scab"], ["rust", "rust+scab", "scab"]),
        (["gray spot", "rust", "rust|gray spot", "gray spot; rust"], ["gray spot", "gray spot+rust", "rust"]),
        (["apple scab", "scab", '"Pepper, bell"', "NA"], ["NA", "Pepper, bell", "apple scab", "scab"]),
    ],
)
def test_a_combination_of_labels_is_one_class(read, cells, classes):
    assert read(table("image,labels", lambda n: f"id{n},{cells[n % 4]}")).manifest.classes == classes


def test_a_stray_cell_costs_its_row_and_not_its_one_hot_column(read):
    rows = ["1,0,,0", "0E+00,1.0,,1", "#DIV/0!,0,,2", "TRUE,FALSE,wet,3", "0,1,,1", "1,1,,0"]
    packed = read(table("id,rust,scab,remark,severity", lambda n: f"id{n},{rows[n]}"), max_loss=0.5)
    assert packed.manifest.classes == ["rust", "rust+scab", "scab"]
    assert [(finding.file, finding.line) for finding in findings(packed, "bad_label")] == [("labels.csv", 4)]
    assert each(packed, "tags")["images/id3.jpg"] == {"remark": "wet", "severity": "3"}


def test_typed_spellings_of_a_class_are_one_class(read):
    cells = ["gray spot", "gray spot", "Gray_Spot", "gray\xa0spot", "gray spot.", "\uff47ray spot"]
    assert read(table("image,label", lambda n: f"id{n},{cells[n]}")).manifest.classes == ["gray spot"]


def test_a_decimal_comma_is_read_where_it_is_unambiguous(read):
    files = table("file;class;xmin;ymin;xmax;ymax", lambda n: f"id{n};rust;8,5;6;{'24' if n else '1,200'};18")
    packed = read(files, max_loss=0.5)
    assert each(packed, "boxes")["images/id1.jpg"] == [("rust", (8.5, 6, 24, 18))]
    assert "'1,200'" in findings(packed, "bad_label")[0].cause


def test_an_unclear_label_column_is_asked_for(read):
    files = table("photo,grower,verdict", lambda n: f"id{n},g{n},{NAMES[n % 2]}")
    with pytest.raises(UserError, match="--label-column: grower, verdict"):
        read(files)
    assert read(files, label_column="Verdict").manifest.classes == list(NAMES)


def test_text_that_is_not_utf8_is_refused_with_its_line(read):
    files = table("image,label", lambda n: f"id{n},{NAMES[n % 2]}")
    with pytest.raises(UserError, match=r"labels\.csv, line 3: not UTF-8"):
        read(files | {"labels.csv": files["labels.csv"].encode("gbk")})


def test_bad_labels_are_listed_and_too_many_stop_the_pack(read):
    causes = {
        f"7 {YOLO_LESION}": "unknown class 7",
        "0 16 12 16 12": "pixel values",
        "0 1.2 .5 .2 .2": "outside the image",
        "0 .5 .5 0 .2": "no width",
        "0 .5 .5 .2": "4 values",
        "0 .5 nan .2 .2": "finite",
    }
    files = DETECTION["darknet"] | {"obj/0.txt": "\n".join(["0 .9 .5 .22 .5", *causes]), "obj/1.txt": "0 9 9 9 9"}
    with pytest.raises(UserError, match=r"obj/0\.txt, line 2: unknown class 7"):
        read(files)
    packed = read(files, max_loss=0.7)
    for line, (finding, cause) in enumerate(zip(findings(packed, "bad_label"), causes.values(), strict=False), 2):
        assert (finding.file, finding.line) == ("obj/0.txt", line) and cause in finding.cause
    assert packed.manifest.findings == {"bad_label": 7, "clipped": 1, "no_good_label": 1}
    assert each(packed, "boxes")["obj/0.jpg"] == [("rust", (50.56, 12, 64, 36))]
    assert "obj/1.jpg" not in contents(packed)


def test_a_missing_voc_file_is_unlabelled_and_an_empty_one_is_background(read):
    two = voc(("scab", LESION), ("rust", LESION), ("rust", (1, 1, 1, 9)))
    packed = read({"a.jpg": jpeg(0), "a.xml": two, "b.jpg": jpeg(1), "b.xml": voc(), "c.jpg": jpeg(2)}, max_loss=0.5)
    assert each(packed, "label") == {"a.jpg": "rust+scab", "b.jpg": "background"}
    assert [finding.file for finding in findings(packed, "unlabelled")] == ["c.jpg"]
    assert [(finding.file, finding.line) for finding in findings(packed, "bad_label")] == [("a.xml", 4)]


def test_a_missing_yolo_file_is_background_unless_its_split_has_no_labels(read):
    packed = read(DETECTION["roboflow"] | {"train/images/a.jpg": jpeg(7), "test/images/b.jpg": jpeg(8)})
    assert each(packed, "label")["train/images/a.jpg"] == "background"
    assert packed.manifest.findings == {"background": 1, "unlabelled": 1}


@pytest.mark.parametrize("folders", [("train", "val"), ("east", "west")])
def test_labels_of_a_missing_photo_never_land_on_its_namesake(read, folders):
    here, there = folders
    files = {f"{here}/0.jpg": jpeg(0), f"{here}/0.xml": voc(("rust", LESION))}
    files |= {f"{there}/0.xml": voc(("scab", LESION)), f"{there}/1.jpg": jpeg(1), f"{there}/1.xml": voc()}
    packed = read(files, max_loss=0.5)
    assert packed.manifest.box_classes == ["rust"]
    assert [finding.file for finding in findings(packed, "unreadable")] == [f"{there}/0.xml"]


def red_box(image):
    rows, columns = np.nonzero(np.asarray(image)[..., 0] > 170)
    return columns.min(), rows.min(), columns.max() + 1, rows.max() + 1


@pytest.mark.parametrize("drawn", ["upright", "stored"])
def test_boxes_stay_on_their_lesions_under_every_exif_rotation(read, drawn):
    files = {}
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[0x0112] = orientation
        files[f"{orientation}.jpg"] = content = encoded(picture(orientation).resize((256, 192)), exif=exif)
        seen = Image.open(io.BytesIO(content))
        seen = ImageOps.exif_transpose(seen) if drawn == "upright" else seen
        files[f"{orientation}.xml"] = voc(("rust", red_box(seen)), size=seen.size)
    samples = contents(read(files, max_side=128))
    assert len(samples) == 8
    for sample in samples.values():
        assert sample["boxes"][0][1] == pytest.approx(red_box(Image.open(io.BytesIO(sample["jpeg"]))), abs=1.5)


def test_the_frame_of_yolo_boxes_is_said_to_be_assumed_and_can_be_set(read):
    exif = Image.Exif()
    exif[0x0112] = 6
    files = {"a.jpg": encoded(picture(0), exif=exif), "a.txt": f"0 {YOLO_LESION}", "classes.txt": "rust"}
    assert read(files).manifest.findings == {"assumed_upright": 1}
    assert each(read(files, box_frame="stored"), "boxes") == {"a.jpg": [("rust", (30, 8, 42, 24))]}


def test_boxes_follow_a_photo_that_was_resized_after_labelling(read):
    packed = read({"a.jpg": jpeg(0), "a.xml": voc(("rust", (80, 60, 240, 180)), size=(640, 480))})
    assert each(packed, "boxes") == {"a.jpg": [("rust", LESION)]} and packed.manifest.findings == {"rescaled": 1}


def test_a_cut_coco_file_is_named(read):
    with pytest.raises(UserError, match=r"all\.json: not valid JSON.*line 1"):
        read({"images/0.jpg": jpeg(0), "all.json": json.dumps(coco([0]))[:-9]})


@settings(derandomize=True, max_examples=200)
@given(st.lists(st.sampled_from(["0", "1", "2", "-1", ".5", "1e-1", "1e999", "nan", "0,5", "x"]), min_size=1))
def test_any_yolo_line_gives_a_finite_box_or_a_cause(words):
    try:
        name, corners = yolo._parse(" ".join(words), dict(enumerate(NAMES)))
    except BadLabel as error:
        assert str(error)
    else:
        assert name == NAMES[int(words[0])] and np.isfinite(corners).all()
