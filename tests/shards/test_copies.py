import io

import cv2
import numpy as np
import pytest
from PIL import Image, ImageEnhance, ImageOps

from leafgrid.shards import copies
from leafgrid.shards.copies import DESCRIPTOR_BYTES, describe_photo, find_groups, has_copy
from leafgrid.shards.synthetic import CLASSES, draw_leaf

BILINEAR = Image.Resampling.BILINEAR


def leaves(count, size, seed=0):
    rng = np.random.default_rng(seed)
    return [Image.fromarray(draw_leaf(rng, CLASSES[number % len(CLASSES)], size).pixels) for number in range(count)]


def describe(images):
    return np.stack([describe_photo(np.asarray(image)) for image in images])


def reencoded(image, quality):
    encoded = io.BytesIO()
    image.save(encoded, "JPEG", quality=quality)
    return Image.open(encoded)


def reflected_corners(image, angle):
    turn = cv2.getRotationMatrix2D(((image.width - 1) / 2, (image.height - 1) / 2), angle, 1)
    return cv2.warpAffine(np.asarray(image), turn, image.size, borderMode=cv2.BORDER_REFLECT)


ALTERATIONS = {
    "exact": lambda image, angle: image,
    "re-encoded": lambda image, angle: reencoded(image, 40),
    "shrunk": lambda image, angle: ImageOps.scale(image, 0.4),
    "enlarged": lambda image, angle: ImageOps.scale(image, 4.3),
    "squeezed square": lambda image, angle: image.resize((100, 100)),
    "letterboxed": lambda image, angle: ImageOps.pad(image, (128, 128)),
    "mirrored": lambda image, angle: ImageOps.mirror(image),
    "quarter turn": lambda image, angle: image.rotate(90, expand=True),
    "black corners": lambda image, angle: image.rotate(angle, BILINEAR),
    "white corners, flipped": lambda image, angle: ImageOps.flip(image.rotate(angle, BILINEAR, fillcolor="white")),
    "reflected corners": reflected_corners,
    "expanded canvas": lambda image, angle: image.rotate(angle, BILINEAR, expand=True),
    "turned and cropped": lambda image, angle: ImageOps.crop(image.rotate(angle, BILINEAR), 16),
    "brightened": lambda image, angle: ImageEnhance.Brightness(image).enhance(1.5),
    "darkened": lambda image, angle: ImageEnhance.Brightness(image).enhance(0.4),
    "channels swapped": lambda image, angle: np.asarray(image)[..., ::-1],
    "grey": lambda image, angle: image.convert("L").convert("RGB"),
}


@pytest.fixture(scope="module")
def photos():
    return [leaf.crop((0, 16, 128, 112)) for leaf in leaves(25, 128)]


@pytest.mark.parametrize("alteration", ALTERATIONS)
def test_each_altered_copy_joins_its_photo_and_no_other(photos, alteration):
    angles = np.random.default_rng(0).uniform(0, 360, len(photos))
    altered = map(ALTERATIONS[alteration], photos, angles)
    assert find_groups(describe([*photos, *altered])).tolist() == 2 * list(range(len(photos)))


@pytest.mark.parametrize("size", [32, 96])
def test_distinct_leaves_stay_apart(size):
    assert find_groups(describe(leaves(600, size))).tolist() == list(range(600))


def test_shared_padding_does_not_make_copies():
    framed = [leaf.crop((0, 20, 96, 76)).rotate(45, BILINEAR, expand=True) for leaf in leaves(200, 96)]
    assert len(set(find_groups(describe(framed)))) == 200


def test_blank_and_nearly_blank_images_join_nothing():
    rng = np.random.default_rng(0)
    images = []
    for level in range(10, 220, 5):
        flat = np.full((64, 64, 3), level, np.uint8)
        stamped = flat.copy()
        stamped[10:14, 30:34] = 255
        slope = flat + np.linspace(0, rng.uniform(5, 30), 64).astype(np.uint8)[:, None]
        images += [flat, stamped, slope, flat + rng.integers(0, 3, flat.shape, np.uint8)]
    assert len(set(find_groups(describe(images)))) == len(images)


def test_two_crowds_of_identical_copies_become_one_group(photos):
    pair = describe([photos[0], photos[0].rotate(30, BILINEAR)])
    assert not find_groups(pair.repeat(40, axis=0)).any()


def test_the_approximate_search_of_large_sets_finds_the_same_copies(photos, monkeypatch):
    monkeypatch.setattr(copies, "_EXACT_SEARCH_UP_TO", 1000)
    turned = [photo.rotate(17 * number, BILINEAR) for number, photo in enumerate(photos)]
    groups = find_groups(describe([*photos, *turned, *leaves(3000, 24, seed=1)]))
    assert groups.tolist() == [*range(len(photos)), *range(len(photos) + 3000)]


def test_equal_ids_join_groups_and_minus_one_joins_nothing(photos):
    descriptors = describe([*photos[:5], ImageOps.mirror(photos[0])])
    groups = find_groups(descriptors, np.array([-1, 7, -1, -1, -1, 7]), np.array([-1, -1, 7, -1, 7, -1]))
    assert groups.tolist() == [0, 0, 1, 2, 1, 0]


def test_has_copy_looks_only_at_the_other_set(photos):
    train = describe(photos[:10])
    others = describe([photos[3].rotate(50, BILINEAR, expand=True), photos[20], photos[20]])
    assert has_copy(others, train).tolist() == [True, False, False]
    assert not has_copy(others, train[:0]).any()
    assert len(has_copy(others[:0], train[:0])) == 0


@pytest.mark.parametrize("shape", [(1, 1), (1, 500), (700, 3), (257, 1031)])
def test_a_photo_of_any_shape_has_a_descriptor_of_one_size(shape):
    descriptor = describe_photo(np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8))
    assert (descriptor.shape, descriptor.dtype) == ((DESCRIPTOR_BYTES,), np.uint8)
