"""Finding and decoding photos. `pack` and `predict` share this, so a model sees the same pixels in both."""

import io
import os
import struct
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, UnidentifiedImageError

from leafgrid.errors import UserError

MAX_PIXELS = 120_000_000
JPEG_QUALITY = 95

# Pillow would otherwise try every format that it knows, and it reads EPS by running Ghostscript.
_FORMATS = ("JPEG", "PNG", "BMP", "TIFF", "WEBP", "GIF", "PPM")
# Some of these cannot be decoded. They count as photos so that they are reported instead of passed over.
_SUFFIXES = tuple(f".{s}" for s in "jpg jpeg jpe jfif png bmp tif tiff webp gif ppm pgm heic heif avif".split())  # noqa: SIM905
_JUNK = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin", "__pycache__"}
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class UnreadablePhoto(UserError):
    def __init__(self, name: str, cause: str) -> None:
        super().__init__(name, cause)
        self.name, self.cause = name, cause

    def __str__(self) -> str:
        return f"{self.name}: {self.cause}."


class ImageBomb(UnreadablePhoto):
    """A file whose header promises more pixels than a camera takes."""


@dataclass(frozen=True)
class Photo:
    pixels: NDArray[np.uint8]  # (height, width, 3), upright RGB
    size: tuple[int, int]  # width and height of the upright photo before shrinking
    orientation: int = 1  # the EXIF orientation that was applied
    plain: bool = False  # the file is a baseline RGB JPEG that decodes to exactly `pixels`


def read_photo(source: Path | bytes, max_side: int | None = None) -> Photo:
    """Decode a photo, turn it upright and shrink it so that no side exceeds `max_side`."""
    name = "The photo" if isinstance(source, bytes) else str(source)
    too_large = f"it claims over {MAX_PIXELS // 10**6} megapixels, like an image bomb. Remove or shrink it"
    try:
        content = source if isinstance(source, bytes) else source.read_bytes()
        with (
            warnings.catch_warnings(action="ignore"),  # Pillow warns of damaged metadata, which is not needed.
            Image.open(io.BytesIO(content), formats=_FORMATS) as image,
        ):
            if image.width * image.height > MAX_PIXELS:
                raise ImageBomb(name, too_large)
            return _decode(image, max_side)
    except Image.DecompressionBombError:
        raise ImageBomb(name, too_large) from None
    except UnidentifiedImageError:
        cause = f"not an image in a format that can be read ({', '.join(_FORMATS)})" if content else "the file is empty"
        raise UnreadablePhoto(name, cause) from None
    except (OSError, ValueError, SyntaxError, EOFError, TypeError) as error:
        raise UnreadablePhoto(name, getattr(error, "strerror", None) or f"damaged image ({error})") from error


def encode_jpeg(pixels: NDArray[np.uint8]) -> bytes:
    """Without chroma subsampling, which would smear the colour of a lesion a few pixels wide."""
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "JPEG", quality=JPEG_QUALITY, subsampling=0)
    return buffer.getvalue()


def _decode(image: Image.Image, max_side: int | None) -> Photo:
    plain = image.format == "JPEG" and image.mode == "RGB" and not image.info.get("progressive")
    if image.format == "TIFF":
        image.load()  # Pillow turns a TIFF upright by itself while loading it, and then drops the tag.
    size = image.size
    scale = min(1.0, max_side / max(size)) if max_side else 1.0
    target = (max(1, round(size[0] * scale)), max(1, round(size[1] * scale)))
    reduced = image.draft(None, target) if target != size else None
    has_tags = "exif" in image.info or "xmp" in image.info or image.format != "JPEG"
    try:
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1) if has_tags else 1
    except (SyntaxError, struct.error):  # The pixels may be sound, and viewers show them unturned.
        orientation, plain = 1, False

    image = _as_rgb(image)
    if image.size != target:
        image = image.resize(target, Image.Resampling.BICUBIC, box=reduced[1] if reduced else None, reducing_gap=3)
    if orientation not in _UPRIGHT:
        return Photo(np.array(image), size, plain=plain and target == size)
    upright = image.transpose(_UPRIGHT[orientation])
    return Photo(np.array(upright), size[::-1] if orientation >= 5 else size, int(orientation))


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # Pillow's own conversion clips at 255, which leaves these white.
        values = np.nan_to_num(np.asarray(image, dtype=np.float32))
        peak = values.max()
        white = 65535 if image.mode.startswith("I;16") or peak > 255 else 1 if peak <= 1 else 255
        image = Image.fromarray((values * (255 / white)).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def is_photo(name: str) -> bool:
    return name.lower().endswith(_SUFFIXES)


def is_junk(name: str) -> bool:
    """Whether a file or folder of this name is hidden, or left behind by an operating system or an office program."""
    return name.startswith((".", "~$")) or name.lower() in _JUNK


def walk(folder: Path) -> Iterator[tuple[str, os.DirEntry[str]]]:
    """Each file under `folder` but the junk, in a fixed order, with its relative path. Links are followed."""

    def visit(path: str, prefix: str, above: frozenset[str]) -> Iterator[tuple[str, os.DirEntry[str]]]:
        real = os.path.realpath(path)
        if real in above:
            return
        try:
            entries = sorted(os.scandir(path), key=lambda entry: entry.name)
        except OSError as error:
            raise UserError(f"Cannot list {path}: {error.strerror}.") from error
        for entry in entries:
            if is_junk(entry.name):
                continue
            if entry.is_dir():
                yield from visit(entry.path, f"{prefix}{entry.name}/", above | {real})
            elif entry.is_file() or not os.path.exists(entry):  # noqa: PTH110 - a broken link must be reported
                yield prefix + entry.name, entry

    return visit(str(folder), "", frozenset())


def find_photos(folder: Path) -> list[Path]:
    """The photos under `folder`, at any depth, sorted."""
    return [folder / name for name, _ in walk(folder) if is_photo(name)]
