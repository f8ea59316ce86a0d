"""Find the copies of a photo from its pixels, without comparing every pair.

A nearest-neighbour search over keys that ignore rotation proposes a few partners for each photo. Each proposal is then
checked by aligning the two descriptors.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from leafgrid.shards.descriptor import (
    DESCRIPTOR_BYTES,
    KEY_SIZE,
    MAX_ZOOM,
    VIEW_BYTES,
    VIEWS,
    describe_photo,
    likeness,
    search_keys,
    spectra,
)

__all__ = ["DESCRIPTOR_BYTES", "describe_photo", "find_groups", "has_copy"]

MIN_LIKENESS = 0.7

_MIN_KEY_COSINE = 0.5
_NEIGHBOURS = 4  # found for each view at each zoom
_CHECKS = 6  # the nearest of those, which are checked
_EXACT_SEARCH_UP_TO = 12_000
_PROBES = 48
_CHUNK = 2048

Ints = NDArray[np.int64]


def find_groups(descriptors: NDArray[np.uint8], *ids: ArrayLike) -> Ints:
    """A group per photo, numbered from 0 in order of first appearance. `descriptors`: (photos, DESCRIPTOR_BYTES).

    Copies share a group, as do photos with equal values in any of `ids`: integer arrays, with -1 for no value.
    """
    views = np.asarray(descriptors).reshape(len(descriptors) * VIEWS, VIEW_BYTES)
    links = [_link_copies(views, np.flatnonzero(views.any(axis=1))) // VIEWS]
    for values in map(np.asarray, ids):
        rows = np.flatnonzero(values != -1)
        _, first, inverse = np.unique(values[rows], return_index=True, return_inverse=True)
        links.append(np.stack([rows, rows[first][inverse]]))
    return _components(np.hstack(links), len(descriptors))


def has_copy(descriptors: NDArray[np.uint8], among: NDArray[np.uint8]) -> NDArray[np.bool_]:
    """For each of `descriptors`, whether it would share a group with any photo `among` the others."""
    groups = find_groups(np.concatenate([descriptors, among]))
    return np.isin(groups[: len(descriptors)], groups[len(descriptors) :])


def _components(links: Ints, count: int) -> Ints:
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    graph = coo_array((np.ones(links.shape[1], bool), tuple(links)), shape=(count, count))
    return np.asarray(connected_components(graph, directed=False)[1], np.int64)


def _chunks(rows: Ints) -> Iterator[Ints]:
    return (rows[start : start + _CHUNK] for start in range(0, len(rows), _CHUNK))


def _link_copies(views: NDArray[np.uint8], rows: Ints) -> Ints:
    """Pairs, (2, n), that connect each set of copies among these `rows` of `views`."""
    links = np.empty((2, 0), np.int64)
    while len(rows) > 1:
        links = np.hstack([links, *_search(views, rows)])
        # A crowd of near-identical copies are each other's only neighbours, so search again with one from each crowd.
        _, first, sizes = np.unique(_components(links, len(views))[rows], return_index=True, return_counts=True)
        rows = rows[first[sizes >= _NEIGHBOURS]]
    return links


def _search(views: NDArray[np.uint8], rows: Ints) -> Iterator[Ints]:
    index = _build_index(views, rows)
    for chunk in _chunks(rows):
        rings = spectra(views[chunk])
        results = [index.search(search_keys(rings, zoom), _NEIGHBOURS) for zoom in range(MAX_ZOOM + 1)]
        distances, found = map(np.stack, zip(*results, strict=True))  # (zooms, views, neighbours)
        cosines = np.where((found < 0) | (rows[found] == chunk[:, None]), -1, 1 - distances / 2)
        least = np.sort(np.hstack(list(cosines)))[:, -_CHECKS, None].clip(min=_MIN_KEY_COSINE)
        for zoom, near in enumerate(cosines >= least):
            asking, partners = near.nonzero()[0], rows[found[zoom][near]]
            alike = likeness(rings[asking], spectra(views[partners]), zoom) >= MIN_LIKENESS
            yield np.stack([chunk[asking], partners])[:, alike]


def _build_index(views: NDArray[np.uint8], rows: Ints) -> Any:
    """A faiss index of the rows' keys. A large one is approximate: it searches only the cells nearest to a query."""
    import faiss

    index: Any
    if len(rows) <= _EXACT_SEARCH_UP_TO:
        index = faiss.IndexFlatL2(KEY_SIZE)
    else:
        cells = 2 * math.isqrt(len(rows))
        index = faiss.index_factory(KEY_SIZE, f"IVF{cells},PQ{KEY_SIZE // 2}x4fs")
        index.nprobe = _PROBES
        sample = np.random.default_rng(0).permutation(rows)[: 50 * cells]
        index.train(np.vstack([search_keys(spectra(views[chunk])) for chunk in _chunks(sample)]))
    for chunk in _chunks(rows):
        index.add(search_keys(spectra(views[chunk])))
    return index
