import cv2
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transfers import count_transfers

from leafgrid.config import AugmentConfig
from leafgrid.shards.loading.collate import collate_samples, get_box_capacity
from leafgrid.shards.packed import BOXES, INDEX, Split
from leafgrid.shards.transforms import pipeline
from leafgrid.shards.transforms.augment import recolor_by_broadcasting, recolor_images, sample_augmentation
from leafgrid.shards.transforms.pipeline import UNIT, BatchTransform
from leafgrid.shards.transforms.resize import ResizeSpec
from leafgrid.shards.transforms.warp import warp_with_torch
from leafgrid.shards.view import Samples

CPU, SIZE = torch.device("cpu"), 96
EACH = {"mirror": 0.5, "flip": 0.5, "turn": 1, "rotate": 180, "scale": 0.4, "crop": 0.4, "shift": 0.3, "mosaic": 1}
COLOUR = {"brightness": 0.3, "saturation": 0.3, "hue": 0.02, "noise": 0.02}
SETTINGS = [{}, *({name: value} for name, value in (EACH | COLOUR).items()), EACH | COLOUR | {"mosaic": 0.5}]


def draw_lesion(rng):
    """A red ellipse on a green image of any shape, with its exact box."""
    width, height = ResizeSpec("detect", SIZE).shape(*rng.integers(200, 400, 2).tolist())
    half = rng.integers(6, 12, 2)
    center = rng.integers(half + 1, np.array([width, height]) - half - 1)
    y, x = np.mgrid[:height, :width] + 0.5
    inside = ((x - center[0]) / half[0]) ** 2 + ((y - center[1]) / half[1]) ** 2 <= 1
    pixels = np.where(inside[..., None], [230, 20, 20], [20, 150, 20]).astype(np.uint8)
    return pixels, [[*(center - half), *(center + half)]]


def transform_images(task, images, augment, rng):
    """A batch of four, from 16 `images` that are each resized pixels and a list of boxes."""
    spec, split = ResizeSpec(task, SIZE), Split(None, "train")
    index = np.zeros(len(images), INDEX)
    index["height"], index["width"], index["boxes"] = np.array([(*each.shape[:2], len(b)) for each, b in images]).T
    vars(split).update(index=index, boxes=np.array([(0, box) for _, boxes in images for box in boxes], BOXES))
    samples = Samples("train", split, task, np.arange(len(images)), ("lesion",))
    vars(samples)["numbering"] = np.zeros(1, np.int64)
    pixels = np.empty((len(images), SIZE, SIZE, 3), np.uint8)
    for (image, _), output in zip(images, pixels, strict=True):
        spec.letterbox(image, output)
    transform = BatchTransform(spec, augment, get_box_capacity(samples, 4 if augment.mosaic else 1), UNIT, CPU)
    params = sample_augmentation(augment, rng, 4, SIZE)
    tiles = np.where(params.mosaic[:, None] | (np.arange(4) == 0), np.arange(16).reshape(4, 4), -1)
    tiles = tiles[:, : transform.tile_count]
    table = transform.create_table(slots=tiles, **collate_samples(samples, tiles, transform), **vars(params))
    return transform.apply(torch.from_numpy(pixels), torch.from_numpy(table), SIZE)


@pytest.mark.parametrize("changes", SETTINGS, ids=lambda changes: "+".join(changes) or "letterbox")
@settings(max_examples=8)
@given(seed=st.integers(0, 2**32 - 1))
def test_boxes_stay_on_their_lesions(changes, seed):
    rng = np.random.default_rng(seed)
    batch = transform_images("detect", [draw_lesion(rng) for _ in range(16)], AugmentConfig(**changes), rng)
    for image, boxes, labels in zip(batch.images, batch.boxes, batch.labels, strict=True):
        red = (image[0] - image[1] > 0.15).numpy().astype(np.uint8)
        lesions = [np.array([x, y, x + w, y + h]) for x, y, w, h, _ in cv2.connectedComponentsWithStats(red)[2][1:]]
        boxes = boxes[labels >= 0].numpy()

        def whole(box):
            return box.min() > 1.5 and box.max() < SIZE - 1.5

        for lesion in filter(whole, lesions):
            assert np.abs(boxes - lesion).max(axis=1).min() <= 2
        for box in boxes:  # A lesion cut by the edge still lies inside its box.
            assert any((lesion[:2] >= box[:2] - 2).all() and (lesion[2:] <= box[2:] + 2).all() for lesion in lesions)


@pytest.mark.parametrize(("task", "mosaic"), [("classify", 0), ("detect", 0), ("detect", 0.5), ("detect", 1)])
@pytest.mark.parametrize("seed", range(3))
def test_the_gpu_warp_is_capturable_and_matches_the_cpu_warp(task, mosaic, seed, monkeypatch):
    rng, spec = np.random.default_rng(seed), ResizeSpec(task, SIZE)
    shapes = [spec.shape(*rng.integers(200, 400, 2).tolist()) for _ in range(16)]
    images = [(cv2.resize(rng.integers(0, 256, (8, 8, 3), np.uint8), shape), []) for shape in shapes]
    augment = AugmentConfig(**EACH | {"mosaic": mosaic})
    expected = transform_images(task, images, augment, np.random.default_rng(seed)).images

    def warp_without_transfers(*arguments):
        with count_transfers() as transfers:
            warped = warp_with_torch(*arguments)
        assert not transfers
        return warped

    monkeypatch.setattr(pipeline, "warp_images", warp_without_transfers)
    actual = transform_images(task, images, augment, np.random.default_rng(seed)).images
    assert (actual - expected).abs().max() <= 4 / 255


def test_a_crowded_mosaic_loses_no_box():
    corners = np.array([[1, 1], [SIZE - 5, 1], [1, SIZE - 5], [SIZE - 5, SIZE - 5]])
    images = [(np.zeros((SIZE, SIZE, 3), np.uint8), [[*corner, *corner + 4]] * 333) for corner in corners[::-1]] * 4
    batch = transform_images("detect", images, AugmentConfig(mosaic=1), np.random.default_rng(0))
    assert (batch.labels >= 0).sum(dim=1).tolist() == [1332] * 4


def test_the_gpu_color_transform_matches_the_cpu_one():
    generator = torch.Generator().manual_seed(0)
    images, matrices = torch.rand(2, 5, 5, 3, generator=generator), torch.rand(2, 3, 3, generator=generator)
    torch.testing.assert_close(recolor_by_broadcasting(images, matrices), recolor_images(images, matrices))


def test_hue_and_saturation_leave_grey_alone_and_brightness_scales_it():
    rng = np.random.default_rng(0)
    assert np.allclose(
        np.ones(3) @ sample_augmentation(AugmentConfig(hue=0.5, saturation=1), rng, 20, 8).color, 1, atol=1e-5
    )
    gains = np.ones(3) @ sample_augmentation(AugmentConfig(brightness=0.3), rng, 200, 8).color
    assert 0.7 <= gains.min() < 0.75 and 1.25 < gains.max() <= 1.3


@given(st.integers(20, 5000), st.integers(20, 5000), st.sampled_from([32, 97, 640]))
def test_a_photos_frame_in_the_input_maps_back_to_its_own_corners(width, height, size):
    fit = ResizeSpec("detect", size)
    shape = fit.shape(width, height)
    frame = np.float32([[*fit.corner(shape), *np.add(fit.corner(shape), shape)]])
    assert max(shape) == size
    assert np.allclose(fit.to_photo(frame, shape, (width, height)), [0, 0, width, height], atol=0.01)
