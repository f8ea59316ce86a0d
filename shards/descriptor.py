"""A photo's descriptor: its fine detail on rings about its centre, and how two descriptors are compared.

The rings' radii shrink by a fixed factor, so rotating a photo turns each ring, mirroring reverses it, and zooming moves
the detail from ring to ring. Contrast is evened out locally, so that brightness does not count, and veins and lesions
count as much as the outline that many leaves share.

Packed sets and run folders store descriptors: a change to how they are made is a change of those formats.
"""

from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

RINGS, ANGLES = 16, 40
VIEWS = 2  # the photo's central square, and the whole photo squeezed into a square
VIEW_BYTES = RINGS * ANGLES // 2
DESCRIPTOR_BYTES = VIEWS * VIEW_BYTES
MAX_ZOOM = 4  # in rings; a factor of 1.6, about what turning a 4:3 photo onto a larger canvas takes
KEY_SIZE = 96

_SIDE = 128
_OUTER_RADIUS = 0.88  # as a share of half the side: clear of the corners that a rotation fills in
_RING_STEP = 0.12  # the log of the ratio of two neighbouring radii
_FINE = 3  # samples per ring and per angle, before smoothing
_MARGIN = 2  # rings sampled beyond each end, only to feed the filters
_NOISE = 0.003  # detail fainter than this, in log brightness, is not amplified
_LEVELS = 3.5  # stored steps per unit of evened-out detail
_BLANK = 0.4 * ANGLES * _LEVELS**2  # the energy per ring under which a view is too empty to match in full
_KEY_HARMONICS = 12
_TURNS = 4 * ANGLES  # the angles at which a pair is compared
_PROMISING = 0.5  # a pair that correlates less is not tried half a ring to either side
_INNER_SLACK = 0.15  # the inner rings suffer most when a copy is a pixel off centre

Floats = NDArray[np.float32]


def _sampling_grid() -> tuple[Floats, Floats]:
    rings = (np.arange((RINGS + 2 * _MARGIN) * _FINE) - _FINE // 2) / _FINE - _MARGIN
    radii = np.minimum(_OUTER_RADIUS * np.exp(-_RING_STEP * rings), 0.97) * _SIDE / 2
    points = np.outer(radii, np.exp(2j * np.pi * np.arange(ANGLES * _FINE) / (ANGLES * _FINE)))
    return (points.real + (_SIDE - 1) / 2).astype(np.float32), (points.imag + (_SIDE - 1) / 2).astype(np.float32)


def _blur(sigma: float, fine: int = 1, margin: int = 0) -> tuple[Floats, Floats]:
    """Matrices `left, right` for which `left @ samples @ right` is a Gaussian blur on the (RINGS, ANGLES) grid."""
    rings = (np.arange((RINGS + 2 * margin) * fine) - fine // 2) / fine - margin - np.arange(RINGS)[:, None]
    angles = (np.arange(ANGLES * fine) / fine - np.arange(ANGLES)[:, None] + ANGLES / 2) % ANGLES - ANGLES / 2
    left, right = (np.exp(-0.5 * (gaps / sigma) ** 2, dtype=np.float32) for gaps in (rings, angles))
    left[left < 1e-6] = right[right < 1e-6] = 0  # subnormal weights slow the products down
    return left / left.sum(axis=1, keepdims=True), (right / right.sum(axis=1, keepdims=True)).T


_GRID = _sampling_grid()
_SHARP, _SOFT, _AROUND = _blur(0.6, _FINE, _MARGIN), _blur(1.3, _FINE, _MARGIN), _blur(1.5)


def describe_photo(pixels: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Upright RGB of any size, (height, width, 3), to (DESCRIPTOR_BYTES,)."""
    # Equal weights make swapped channels harmless, and keep whatever channel survives overexposure.
    grey = cv2.transform(np.ascontiguousarray(pixels), np.full((1, 3), 1 / 3))
    while min(grey.shape) >= 2 * _SIDE:
        grey = cv2.resize(grey, (grey.shape[1] // 2, grey.shape[0] // 2))
    height, width = grey.shape
    top, left = max(height - width, 0) // 2, max(width - height, 0) // 2
    detail = np.zeros((VIEWS, RINGS, ANGLES), np.int8)
    detail[0] = _detail(grey[top : height - top, left : width - left])
    if top or left:
        detail[1] = _detail(grey)
    nibbles = detail.view(np.uint8).reshape(-1, 2) & 15
    return np.asarray(nibbles[:, 0] << 4 | nibbles[:, 1], np.uint8)


def _detail(grey: NDArray[Any]) -> NDArray[Any]:
    """(RINGS, ANGLES), the outermost ring first, in whole numbers from -7 to 7."""
    shrinking = min(grey.shape) > _SIDE
    square = cv2.resize(grey, (_SIDE, _SIDE), interpolation=cv2.INTER_AREA if shrinking else cv2.INTER_LINEAR)
    samples = cv2.remap(np.log(square + np.float32(16)), *_GRID, cv2.INTER_LINEAR)
    detail = _SHARP[0] @ samples @ _SHARP[1] - _SOFT[0] @ samples @ _SOFT[1]
    detail -= detail.mean(axis=1, keepdims=True)
    contrast = np.sqrt(_AROUND[0] @ detail**2 @ _AROUND[1] + _NOISE**2)
    return np.asarray((_LEVELS * detail / contrast).round().clip(-7, 7))


def spectra(views: NDArray[np.uint8]) -> NDArray[np.complex64]:
    """Each ring's Fourier series, from (n, VIEW_BYTES) to (n, RINGS, ANGLES // 2 + 1)."""
    from scipy.fft import rfft

    detail = np.stack([views, views << 4], axis=-1).view(np.int8) >> 4
    return np.asarray(rfft(detail.reshape(-1, RINGS, ANGLES).astype(np.float32), norm="ortho"))


def search_keys(rings: NDArray[np.complex64], zoom: int = 0) -> Floats:
    """Unit vectors, (n, KEY_SIZE), that rotating or mirroring leaves alone, of `spectra` zoomed in by `zoom` rings."""
    from scipy.fft import dct

    strength = np.abs(rings[:, zoom : zoom + RINGS - MAX_ZOOM, 1 : _KEY_HARMONICS + 1])
    strength /= np.linalg.norm(strength, axis=1, keepdims=True) + 1e-6
    # The mean over rings is alike in all photos, and the fastest changes do not survive a zoom by half a ring.
    keys = dct(strength, axis=1)[:, 1 : KEY_SIZE // _KEY_HARMONICS + 1].reshape(-1, KEY_SIZE)
    return np.asarray(keys / (np.linalg.norm(keys, axis=1, keepdims=True) + 1e-6))


def likeness(wide: NDArray[np.complex64], close: NDArray[np.complex64], zoom: int) -> Floats:
    """The correlation of each pair of `spectra` at its best angle and mirroring: at most 1, and 0 if clearly unrelated.

    `wide` is zoomed in by `zoom` rings, give or take half a ring.
    """
    scores = np.zeros(len(wide), np.float32)
    promising = _correlation(wide[:, zoom:], close[:, : RINGS - zoom]).max(axis=1) >= _PROMISING
    wide, close = wide[promising], close[promising]
    # Averaging two rings loses about a tenth of their strength.
    wide_between, close_between = (0.55 * (rings[:, 1:] + rings[:, :-1]) for rings in (wide, close))
    less = (wide_between[:, zoom - 1 :], close) if zoom else (wide, close_between)
    pairings = (less, (wide[:, zoom:], close), (wide_between[:, zoom:], close))
    scores[promising] = np.max([_best_match(*pairing) for pairing in pairings], axis=0)
    return scores


def _best_match(first: NDArray[Any], second: NDArray[Any]) -> Floats:
    rings = min(first.shape[1], second.shape[1])
    overall = _correlation(first[:, :rings], second[:, :rings])

    # Padding bars and filled-in corners look alike in unrelated photos, so the inner rings must not disagree either.
    first, second = first[:, rings // 2 : rings], second[:, rings // 2 : rings]
    energy = (_energy(first) + _energy(second))[:, None]
    difference = (energy - 2 * _products(first, second)) / np.maximum(energy, 2 * _BLANK * first.shape[1])
    return np.asarray(np.minimum(overall, 1 + _INNER_SLACK - difference).max(axis=1))


def _correlation(first: NDArray[Any], second: NDArray[Any]) -> Floats:
    energies = np.maximum([_energy(first), _energy(second)], _BLANK * first.shape[1])
    return np.asarray(_products(first, second) / np.sqrt(energies.prod(axis=0))[:, None])


def _products(first: NDArray[Any], second: NDArray[Any]) -> Floats:
    """The dot product of each pair at every turn, mirrored and not: (n, 2 * _TURNS)."""
    from scipy.fft import irfft

    cross = np.stack([(first * other).sum(axis=1) for other in (second, second.conj())], axis=1)
    return np.asarray(irfft(cross, _TURNS, norm="forward").reshape(-1, 2 * _TURNS))


def _energy(rings: NDArray[Any]) -> Floats:
    parts = rings.view(np.float32)
    return np.asarray(2 * np.einsum("nrh,nrh->n", parts, parts))
