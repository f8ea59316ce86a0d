import numpy as np
import pytest
import yaml
from PIL import Image

from leafgrid.errors import UserError
from leafgrid.shards.synthetic import BOX_CLASSES, CLASSES, MARKER, MIN_SIZE, draw_leaf, write_synthetic


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*.jpg")}


@pytest.mark.parametrize("size", [MIN_SIZE, 33, 96])
@pytest.mark.parametrize("label", CLASSES)
def test_only_diseased_leaves_have_boxes_and_all_lie_inside_the_image(label, size):
    rng = np.random.default_rng(0)
    for _ in range(30):
        leaf = draw_leaf(rng, label, size)
        assert leaf.pixels.shape == (size, size, 3)
        assert leaf.pixels.dtype == np.uint8
        assert (len(leaf.boxes) == 0) == (label == "healthy")
        assert ((leaf.boxes >= 0) & (leaf.boxes <= size)).all()
        assert (leaf.boxes[:, 2:] > leaf.boxes[:, :2]).all()


def test_boxes_lie_on_their_lesions():
    rng = np.random.default_rng(0)
    redder = []
    for _ in range(30):
        leaf = draw_leaf(rng, "rust", 96)
        for left, top, right, bottom in leaf.boxes.astype(int):
            red, green, _ = leaf.pixels[(top + bottom) // 2, (left + right) // 2]
            redder.append(red > green)
    assert np.mean(redder) > 0.85


def test_a_seed_fixes_the_leaves_and_a_larger_count_only_adds_to_them(tmp_path):
    for name, count, seed in (("few", 10, 0), ("more", 15, 0), ("other", 10, 1)):
        write_synthetic(tmp_path / name, count, size=32, seed=seed)
    few, more, other = (contents(tmp_path / name) for name in ("few", "more", "other"))
    assert few.items() < more.items()
    assert not set(few.values()) & set(other.values())


def test_class_folders_are_balanced_and_marked_as_synthetic(tmp_path):
    write_synthetic(tmp_path, 3 * len(CLASSES), size=40)
    assert {path.name: len(contents(path)) for path in tmp_path.iterdir() if path.is_dir()} == dict.fromkeys(CLASSES, 3)
    assert Image.open(next(tmp_path.rglob("*.jpg"))).size == (40, 40)
    assert "synthetic" in (tmp_path / MARKER).read_text()


def test_yolo_labels_give_back_the_drawn_boxes(tmp_path):
    write_synthetic(tmp_path, len(CLASSES), task="detect", size=64, seed=3)
    names = yaml.safe_load((tmp_path / "data.yaml").read_text())["names"]
    assert names == list(BOX_CLASSES)
    for number, (label, image) in enumerate(zip(CLASSES, sorted((tmp_path / "images").iterdir()), strict=True)):
        rows = np.array((tmp_path / "labels" / f"{image.stem}.txt").read_text().split(), float).reshape(-1, 5)
        centre, extent = rows[:, 1:3] * 64, rows[:, 3:] * 64
        drawn = draw_leaf(np.random.default_rng([3, number]), label, 64)
        np.testing.assert_allclose(np.hstack([centre - extent / 2, centre + extent / 2]), drawn.boxes, atol=1e-3)
        assert all(names[int(kind)] == label for kind in rows[:, 0])


@pytest.mark.parametrize(("count", "size"), [(0, 96), (10, MIN_SIZE - 1)])
def test_an_impossible_set_is_refused_before_anything_is_written(tmp_path, count, size):
    with pytest.raises(UserError, match="at least"):
        write_synthetic(tmp_path / "out", count, size=size)
    assert not (tmp_path / "out").exists()
