import io
import struct
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps
from shards.test_pack_support import HEIGHT, WIDTH, encoded, jpeg, picture, write

from leafgrid.shards.photos import ImageBomb, UnreadablePhoto, find_photos, read_photo

PADDING_VALUE = picture(0).convert("L")


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_photo_comes_out_upright(kind, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    content = encoded(picture(0), kind, exif=exif, **({"compression": "jpeg"} if kind == "TIFF" else {}))
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(content)))
    photo = read_photo(content)
    assert photo.size == upright.size == ((HEIGHT, WIDTH) if orientation > 4 else (WIDTH, HEIGHT))
    assert np.array_equal(photo.pixels, upright)
    assert photo.plain == (kind == "JPEG" and orientation == 1)


@pytest.mark.parametrize(
    ("image", "kind", "expected"),
    [
        (PADDING_VALUE, "PNG", PADDING_VALUE),
        (Image.fromarray(np.asarray(PADDING_VALUE).astype(np.uint16) * 257), "PNG", PADDING_VALUE),
        (picture(0).convert("RGBA"), "PNG", picture(0)),
        (Image.new("RGBA", (9, 9), (10, 20, 30, 0)), "PNG", Image.new("RGB", (9, 9), "white")),
        (picture(0).convert("CMYK"), "JPEG", picture(0)),
    ],
)
def test_every_colour_mode_becomes_the_same_rgb(image, kind, expected):
    photo = read_photo(encoded(image, kind))
    assert np.abs(photo.pixels.astype(int) - np.asarray(expected.convert("RGB"))).mean() < 3
    assert not photo.plain


def test_reduced_decoding_agrees_with_shrinking_the_whole_photo():
    large = picture(0).resize((1003, 751))
    photo = read_photo(encoded(large), max_side=100)
    assert photo.size == (1003, 751)
    assert np.abs(photo.pixels.astype(int) - np.asarray(large.resize((100, 75)))).mean() < 3
    assert read_photo(jpeg(0), max_side=100).pixels.shape == (HEIGHT, WIDTH, 3)


def test_damaged_exif_does_not_cost_the_photo():
    assert read_photo(encoded(picture(0), exif=b"Exif\0\0nonsense", dpi=(72, 72))).size == (WIDTH, HEIGHT)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"<html>", "not an image"),
        (jpeg(0)[:-400], "truncated"),
        (encoded(PADDING_VALUE, "EPS"), "not an image"),
    ],
)
def test_an_unreadable_photo_is_named_with_its_cause(tmp_path, content, cause):
    with pytest.raises(UnreadablePhoto, match=rf"leaf\.jpg.*{cause}"):
        read_photo(write(tmp_path, {"leaf.jpg": content}) / "leaf.jpg")


@pytest.mark.parametrize("side", [12_000, 100_000])
def test_an_image_bomb_is_refused_by_its_header(side):
    png = encoded(PADDING_VALUE, "PNG")
    header = b"IHDR" + struct.pack(">II", side, side) + png[24:29]
    with pytest.raises(ImageBomb):
        read_photo(png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:])


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.sampled_from(["JPEG", "PNG", "BMP", "GIF", "WEBP"]), st.integers(0, 300), st.binary(min_size=1, max_size=2))
def test_damage_gives_pixels_or_the_one_error(kind, at, damage):
    content = encoded(picture(0), kind)
    try:
        photo = read_photo(content[:at] + damage + content[at + len(damage) :], 32)
    except UnreadablePhoto as error:
        assert error.cause
    else:
        assert photo.pixels.shape[2] == 3 and max(photo.pixels.shape[:2]) <= 32


def test_photos_are_found_at_any_depth_without_junk_or_loops(tmp_path):
    junk = [".DS_Store", "Thumbs.db", "__MACOSX/a.jpg", "b/._c.jpg", "notes.txt"]
    write(tmp_path, dict.fromkeys(["b/deep/叶 1.2.PNG", "a.JPG", *junk], b""))
    (tmp_path / "b" / "loop").symlink_to(tmp_path)
    assert find_photos(tmp_path) == [tmp_path / "a.JPG", tmp_path / "b/deep/叶 1.2.PNG"]
