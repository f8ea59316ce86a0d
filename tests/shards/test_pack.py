import io
import json
import os
import signal
import subprocess
import sys
import uuid
import zlib
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image, ImageOps
from shards.test_pack_support import class_folders, contents, each, encoded, findings, jpeg, picture, write

from leafgrid.errors import UserError
from leafgrid.shards import ingest, writer
from leafgrid.shards.ensure import ensure_packed
from leafgrid.shards.pack import PackOptions, describe, pack, summary
from leafgrid.shards.packed import PackedSet
from leafgrid.storage import Folder


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("LEAFGRID_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def source(tmp_path):
    return write(tmp_path / "source", class_folders())


@pytest.fixture
def out(tmp_path):
    return tmp_path / "new" / "out"


def snapshot(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def mirrored(source, name):
    return encoded(ImageOps.mirror(Image.open(source / name)))


def one_in(packed, split):
    return next(name for name, found in each(packed, "split").items() if found == split)


def test_the_stock_reader_and_the_index_find_the_source_bytes(source, out, monkeypatch):
    import webdataset

    monkeypatch.setattr(writer, "SHARD_BYTES", 40_000)
    before = snapshot(source)
    packed = pack([source], out)
    train = packed.split("train")
    assert len(train.shards) > 1 and all(shard.size <= 40_000 + 10_240 for shard in train.shards)
    samples = list(webdataset.WebDataset([str(out / shard.name) for shard in train.shards], shardshuffle=False))
    for sample, entry, listed in zip(samples, train.index, train.samples(), strict=True):
        label = listed["source"].split("/")[0]
        assert json.loads(sample["json"]) == {"source": listed["source"], "label": label}
        assert packed.manifest.classes[int(sample["cls"])] == label
        members = (out / train.shards[entry["shard"]].name).read_bytes()[entry["offset"] :][: entry["length"]]
        assert zlib.crc32(members) == entry["checksum"]
    assert each(packed, "jpeg") == class_folders()
    assert len(packed.array("train.descriptors.npy")) == len(train)
    assert snapshot(source) == before


def test_the_same_photos_give_the_same_shards_anywhere(source, tmp_path):
    first = pack([source], tmp_path / "a")
    second = pack([write(tmp_path / "train", class_folders())], tmp_path / "b")
    assert first.manifest.fingerprint == second.manifest.fingerprint
    assert first.folder.read("train-000000.tar") == second.folder.read("train-000000.tar")
    assert pack([source], tmp_path / "c", PackOptions(seed=1)).manifest.fingerprint != first.manifest.fingerprint


def test_large_photos_are_shrunk_and_marked(source, out):
    sample = contents(pack([source], out, PackOptions(max_side=32)))["rust/0.jpg"]
    assert Image.open(io.BytesIO(sample["jpeg"])).size == (32, 24)
    assert sample["entry"][["width", "height", "shrunk"]].item() == (32, 24, True)


def test_the_same_command_again_does_nothing_unless_a_shard_is_gone(source, out):
    first = pack([source], out)
    stages = []
    assert pack([source], out, progress=lambda *stage: stages.append(stage)).manifest == first.manifest
    assert not stages
    shard = (out / "val-000000.tar").read_bytes()
    (out / "val-000000.tar").unlink()
    assert pack([source], out).folder.read("val-000000.tar") == shard


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "does not exist"),
        ({"notes.txt": "x"}, "has no photos"),
        ({"a.jpg": jpeg(0)}, "no labels"),
        (class_folders([0, 2]), "only one class"),
        ({**class_folders(range(9)), "rust/cut.jpg": jpeg(9)[:900]}, r"1 of 10 photos(.|\n)*cut\.jpg(.|\n)*--max-loss"),
        ({**class_folders(), "rust/bomb.ppm": b"P6 90000 90000 255 "}, r"bomb\.ppm.*image bomb"),
    ],
)
def test_a_refused_pack_writes_nothing(tmp_path, out, files, message):
    with pytest.raises(UserError, match=message):
        pack([write(tmp_path / "source", files)], out)
    assert not out.parent.exists()


def test_nothing_of_the_users_is_overwritten(source, out, tmp_path):
    with pytest.raises(UserError, match=r"thesis\.tex"):
        pack([source], write(tmp_path / "papers", {"thesis.tex": "x"}))
    with pytest.raises(UserError, match="inside the source"):
        pack([source], source / "packed")
    pack([source], out)
    before = snapshot(out)
    with pytest.raises(UserError, match="other photos"):
        pack([write(tmp_path / "other", class_folders(range(100, 110)))], out)
    with pytest.raises(UserError, match="--ratios"):
        pack([source], out, PackOptions(ratios="1:1"))
    assert snapshot(out) == before


def test_what_is_left_out_is_listed(source, out):
    packed = pack([write(source, {"rust/empty.jpg": b"", "stray.jpg": jpeg(99), "SYNTHETIC": ""})], out)
    assert "  rust/empty.jpg: the file is empty" in describe(packed)
    assert [finding.file for finding in findings(packed, "unlabelled")] == ["stray.jpg"]
    facts = json.loads(json.dumps(summary(packed)))
    assert facts["synthetic"] and facts["problems"] == {"unreadable": 1, "unlabelled": 1}
    assert sum(split["classes"]["rust"] for split in facts["splits"].values()) == 15


def test_copies_share_a_split_unless_the_splits_are_kept(tmp_path):
    source = write(tmp_path / "source", class_folders(range(20), "Train/") | class_folders(range(20, 30), "Valid/"))
    write(source, {"Valid/rust/copy.jpg": mirrored(source, "Train/rust/0.jpg")})
    mended = pack([source], tmp_path / "mended")
    splits = each(mended, "split")
    assert splits["Valid/rust/copy.jpg"] == splits["Train/rust/0.jpg"]
    assert Counter(splits.values()) == {"train": 20, "val": 11}
    moved = {name for name, split in splits.items() if not name.lower().startswith(split)}
    assert {finding.file for finding in findings(mended, "moved")} == moved and not mended.manifest.leaky
    kept = pack([source], tmp_path / "kept", PackOptions(keep_splits=True))
    assert each(kept, "split")["Valid/rust/copy.jpg"] == "val" and kept.manifest.leaky


def test_identical_photos_with_different_labels_are_never_evaluated(source, out):
    twins = {f"scab/twin{seed}.png": encoded(Image.open(source / f"rust/{seed}.jpg"), "PNG") for seed in (0, 2, 4, 6)}
    packed = pack([write(source, twins)], out)
    conflicts, splits = findings(packed, "conflict"), each(packed, "split")
    assert len(conflicts) == 8 and {splits[finding.file] for finding in conflicts} == {"train"}


def test_a_named_grouping_holds_across_splits_and_folds(tmp_path, out):
    source = write(tmp_path / "source", {f"c{n % 2}/tree{n // 4}_{n}.jpg": jpeg(n) for n in range(48)})
    samples = contents(pack([source], out, PackOptions(group_by=r"tree(\d+)", folds=3)))
    places = {(name[3:].split("_")[0], s["split"], int(s["entry"]["fold"])) for name, s in samples.items()}
    assert len(places) == 12
    assert {place[1:] for place in places} == {("train", 0), ("train", 1), ("train", 2), ("test", -1)}
    with pytest.raises(UserError, match="not a tag"):
        pack([source], tmp_path / "typo", PackOptions(group_by="orchard"))


def test_sources_merge_with_renames_and_a_tag(source, tmp_path, out):
    field = write(tmp_path / "field", {"Rost/a.jpg": jpeg(50), "Scab /b.jpg": jpeg(51)})
    packed = pack([source, field], out, PackOptions(renames={"Rost": "rust"}))
    assert packed.manifest.classes == ["rust", "scab"]
    assert each(packed, "tags")["Rost/a.jpg"] == {"source": "field"}
    assert [finding.file for finding in findings(packed, "merged")] == ["Scab"]
    with pytest.raises(UserError, match="Did you mean 'rust'"):
        pack([source], tmp_path / "typo", PackOptions(renames={"rusty": "x"}))


def test_old_photos_keep_their_split_through_growth_renaming_and_absence(source, out):
    before = each(pack([source], out), "split")
    absent = list(before)[::3]
    for name in absent:
        (source / name).unlink()
    grown = pack([write(source, class_folders(range(30, 50)))], out, PackOptions(max_side=32))
    assert len(findings(grown, "gone")) == len(absent)
    write(source, {name.replace("/", "/back-"): class_folders()[name] for name in absent})
    after = {name.replace("back-", ""): split for name, split in each(pack([source], out), "split").items()}
    assert len(after) == 50 and before.items() <= after.items()


def test_a_copy_takes_the_split_of_the_photo_that_it_replaces(source, out):
    before = each(pack([source], out), "split")
    for name in before:
        write(source, {name.replace("/", "/new-"): mirrored(source, name)})
        (source / name).unlink()
    assert {name.replace("new-", ""): split for name, split in each(pack([source], out), "split").items()} == before


def test_a_new_link_to_training_takes_a_photo_out_of_evaluation(tmp_path, out):
    source = write(tmp_path / "source", {f"c{n % 2}/tree{n}.jpg": jpeg(n) for n in range(30)})
    options = PackOptions(group_by=r"tree(\d+)")
    first = pack([source], out, options)
    trained, evaluated = one_in(first, "train"), one_in(first, "val")
    grown = pack([write(source, {trained.replace(".jpg", "b.jpg"): mirrored(source, evaluated)})], out, options)
    assert evaluated not in contents(grown)
    assert [finding.file for finding in findings(grown, "withdrawn")] == [evaluated]


def test_a_packed_set_as_a_source_keeps_its_splits(source, tmp_path, out):
    first = pack([source], tmp_path / "first", PackOptions(seed=5))
    merged = pack([tmp_path / "first", write(tmp_path / "more", class_folders(range(30, 40)))], out)
    assert each(first, "split").items() < each(merged, "split").items()


@pytest.mark.parametrize("remote", [False, True])
@pytest.mark.parametrize("stage", ["Reading photos", "Writing shards"])
def test_an_interrupted_pack_continues_where_it_stopped(source, tmp_path, monkeypatch, stage, remote):
    monkeypatch.setattr(ingest, "CHUNK_PHOTOS", 2)
    out = Folder.at(f"memory://{uuid.uuid4().hex}" if remote else tmp_path / "out")
    options = PackOptions(max_side=32)

    def interrupt(name, done, total):
        if name == stage and done == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        pack([source], out, options, map_fn=map, progress=interrupt)
    assert not out.exists("manifest.json")
    starts = {}
    resumed = pack([source], out, options, map_fn=map, progress=lambda name, done, _: starts.setdefault(name, done))
    assert starts[stage] == 2
    straight = pack([source], tmp_path / "straight", options, map_fn=map)
    assert out.names() == straight.folder.names() and resumed.manifest == straight.manifest
    assert all(out.read(name) == straight.folder.read(name) for name in out.names())


def test_a_plain_script_uses_workers_that_end_when_it_is_killed(source, out, tmp_path):
    script = f"""
import os, sys
from leafgrid.shards import ensure, ingest, pack, unpack
assert "torch" not in sys.modules
print("started", flush=True)
ingest.CHUNK_PHOTOS = 2
pack.pack([{str(source)!r}], {str(out)!r}, progress=lambda _, done, __: done == 6 and os.kill(os.getpid(), 9))
"""
    # `run` returns only once the workers, which share the script's pipes, are gone too.
    command = [sys.executable, write(tmp_path, {"script.py": script}) / "script.py"]
    result = subprocess.run(command, capture_output=True, timeout=120)
    assert (result.returncode, result.stdout) == (-signal.SIGKILL, b"started\n"), result.stderr
    with pytest.raises(UserError, match="not a packed set"):
        ensure_packed(out)


def test_first_use_packs_again_on_a_change_and_leaves_the_old_set_whole(source):
    first = ensure_packed(source)
    before = snapshot(first.folder.local)
    assert ensure_packed(source).folder == ensure_packed(first.folder.url).folder == first.folder
    smaller = ensure_packed(source, PackOptions(max_side=32))
    grown = ensure_packed(write(source, class_folders(range(30, 45))))
    assert each(first, "split") == each(smaller, "split")
    assert each(first, "split").items() < each(grown, "split").items()
    assert snapshot(first.folder.local) == before
    assert list(ensure_packed(source, PackOptions(ratios="1:1")).manifest.splits) == ["train", "val"]


def test_an_edit_that_keeps_size_and_date_is_noticed(tmp_path):
    source = write(tmp_path / "source", class_folders(range(6)) | {"rust/x.bmp": encoded(picture(50), "BMP")})
    first, status = ensure_packed(source), (source / "rust/x.bmp").stat()
    write(source, {"rust/x.bmp": encoded(picture(51), "BMP")})
    os.utime(source / "rust/x.bmp", ns=(status.st_atime_ns, status.st_mtime_ns))
    assert ensure_packed(source).manifest.fingerprint != first.manifest.fingerprint


def test_two_first_uses_at_once_pack_once(source):
    stages = []
    with ThreadPoolExecutor(2) as pool:
        sets = list(pool.map(lambda _: ensure_packed(source, progress=lambda *stage: stages.append(stage)), range(2)))
    assert sets[0].manifest == sets[1].manifest == PackedSet.open(sets[0].folder).manifest
    assert stages.count(("Reading labels", 0, 1)) == 1


def test_a_whole_set_is_never_split_again(tmp_path):
    assert set(each(ensure_packed(write(tmp_path / "a", class_folders([0, 2])), whole=True), "split").values()) == {
        "test"
    }
    leaky = ensure_packed(
        write(tmp_path / "b", class_folders([0, 1], "train/") | class_folders([0], "test/")), whole=True
    )
    assert each(leaky, "split") == {"train/rust/0.jpg": "train", "train/scab/1.jpg": "train", "test/rust/0.jpg": "test"}
    assert leaky.manifest.leaky and np.all(leaky.split("test").index["fold"] == -1)


@pytest.mark.parametrize(
    "options",
    [{"ratios": "7"}, {"layout": "yolov5"}, {"max_side": 0}, {"folds": 1}, {"group_by": "("}, {"max_loss": 5}],
)
def test_a_wrong_option_is_refused_before_any_work(options):
    with pytest.raises(UserError):
        PackOptions(**options)
