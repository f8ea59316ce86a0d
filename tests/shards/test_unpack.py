import pytest
from shards.test_pack_support import contents, jpeg, write

from leafgrid.errors import UserError
from leafgrid.shards.pack import PackOptions, pack
from leafgrid.shards.unpack import unpack


@pytest.fixture
def packed(tmp_path):
    files = {"classes.txt": "no\nrust: [late]"}
    for n in range(20):
        files[f"images/{n // 5}/{n % 5}.jpg"] = jpeg(n)
        files[f"labels/{n // 5}/{n % 5}.txt"] = f"{n % 2} 0.25 0.5 0.25 0.125\n" * (n % 3)
    return pack([write(tmp_path / "source", files)], tmp_path / "packed")


def by_pixels(packed, *fields):
    return {sample["jpeg"]: [sample[field] for field in fields] for sample in contents(packed).values()}


@pytest.mark.parametrize("layout", ["yolo", "coco"])
def test_boxes_and_splits_come_back_the_same(packed, tmp_path, layout):
    unpack(packed, tmp_path / "out", layout)
    again = pack([tmp_path / "out"], tmp_path / "again", PackOptions(keep_splits=True))
    assert again.manifest.layouts == [layout]
    assert by_pixels(again, "split", "boxes") == by_pixels(packed, "split", "boxes")


def test_class_names_cannot_leave_the_folder_or_merge(tmp_path):
    names = ["../../escaped", "..", "a/b", "a:b"]
    files = {f"{n}.jpg": jpeg(n) for n in range(20)}
    files["t.csv"] = "image,label\n" + "".join(f"{n},{names[n % 4]}\n" for n in range(20))
    packed = pack([write(tmp_path / "source", files)], tmp_path / "packed")
    unpack(packed, tmp_path / "out", "folders")
    written = {path.read_bytes(): path.parts[-3:-1] for path in (tmp_path / "out").glob("*/*/*.jpg")}
    assert {content: [split] for content, (split, _) in written.items()} == by_pixels(packed, "split")
    assert len({(written[jpeg(n)][1], n % 4) for n in range(20)}) == len({name for _, name in written.values()}) == 4
    with pytest.raises(UserError, match="no boxes"):
        unpack(packed, tmp_path / "boxes", "yolo")


def test_a_used_folder_or_a_damaged_shard_is_refused_with_nothing_written(packed, tmp_path):
    with pytest.raises(UserError, match="already exists"):
        unpack(packed, tmp_path / "source", "yolo")
    shard = tmp_path / "packed" / "val-000000.tar"
    shard.write_bytes(shard.read_bytes()[:2000])
    with pytest.raises(UserError, match=r"val-000000\.tar"):
        unpack(packed, tmp_path / "out", "yolo")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["packed", "source"]
