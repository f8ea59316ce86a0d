"""Tell the user what a packed set holds, and what `pack` left out or changed."""

import csv
import io
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from leafgrid.shards.packed import REPORT, PackedSet
from leafgrid.shards.sources.records import FINDINGS, Finding

_EXAMPLES = {"unreadable": 3, "bad_label": 3, "no_good_label": 3, "unlabelled": 1, "merged": 3, "nested": 1}
_LEAKY = "Copies of a photo lie in several splits, so scores on this set are leaky."


def report_csv(findings: Sequence[Finding]) -> bytes:
    text = io.StringIO()
    kinds = list(FINDINGS)
    ordered = sorted(findings, key=lambda finding: (kinds.index(finding.kind), finding.file, finding.line or 0))
    csv.writer(text).writerows([Finding._fields, *ordered])
    return text.getvalue().encode("utf-8-sig", "backslashreplace")  # Excel reads UTF-8 only after a BOM.


def read_findings(packed: PackedSet) -> list[Finding]:
    if REPORT not in packed.manifest.files:
        return []
    _, *rows = csv.reader(io.StringIO(packed.read(REPORT).decode("utf-8-sig"), newline=""))
    return [Finding(kind, file, cause, int(line) if line else None) for kind, file, cause, line in rows]


def describe(packed: PackedSet) -> list[str]:
    manifest = packed.manifest
    sizes = {name: split.samples for name, split in manifest.splits.items()}
    classes = manifest.box_classes or manifest.classes
    boxes = f" with {sum(len(packed.split(name).boxes) for name in sizes):,} boxes" if manifest.box_classes else ""
    lines = [
        f"{sum(sizes.values()):,} {'synthetic ' * manifest.synthetic}photos{boxes}, read as "
        f"{' and '.join(dict.fromkeys(manifest.layouts))}: {', '.join(f'{n:,} {name}' for name, n in sizes.items())}"
        + (f", with train in {manifest.folds} folds." if manifest.folds else "."),
        f"Classes ({len(classes)}): {', '.join(classes[:20])}{', ...' * (len(classes) > 20)}.",
    ]
    if manifest.task == "classify" and "val" in sizes:
        evaluated = set(np.unique(packed.split("val").index["label"]).tolist())
        if absent := [name for label, name in enumerate(classes) if label not in evaluated]:
            lines.append(f"Classes with no photo in val: {', '.join(absent[:20])}{', ...' * (len(absent) > 20)}.")
    by_kind = defaultdict(list)
    for finding in read_findings(packed):
        by_kind[finding.kind].append(finding)
    for kind, findings in by_kind.items():
        words = FINDINGS[kind]
        lines.append(f"{words[0].upper()}{words[1:]}: {len(findings):,}.")
        lines += [f"  {finding}" for finding in findings[: _EXAMPLES.get(kind, 0)]]
    if manifest.leaky:
        lines.append(_LEAKY)
    if by_kind:
        lines.append(f"Each is listed in {packed.folder.path(REPORT)}.")
    return lines


def summary(packed: PackedSet) -> dict[str, Any]:
    """Counts by class and split, box sizes, copies and problems, as plain JSON values."""
    manifest = packed.manifest
    splits = {name: packed.split(name) for name in manifest.splits}
    group_sizes = np.unique(np.concatenate([split.index["group"] for split in splits.values()]), return_counts=True)[1]
    result: dict[str, Any] = {
        "path": str(packed.folder),
        **manifest.model_dump(include={"task", "classes", "box_classes", "fingerprint", "max_side", "folds"}),
        **manifest.model_dump(include={"leaky", "synthetic", "layouts"}),
        "splits": {
            name: {
                "photos": len(split),
                "classes": _counts(split.index["label"], manifest.classes),
                "boxes": _counts(split.boxes["label"], manifest.box_classes),
            }
            for name, split in splits.items()
        },
        "box_sizes": {},
        "copies": {
            "photos": manifest.findings.get("copy", 0),
            "groups": int((group_sizes > 1).sum()),
            "largest_group": int(group_sizes.max()),
        },
        "problems": {kind: count for kind, count in manifest.findings.items() if kind != "copy"},
        "report": packed.folder.path(REPORT),
    }
    boxes = np.concatenate([split.boxes for split in splits.values()])
    sides = np.sqrt((boxes["xyxy"][:, 2:] - boxes["xyxy"][:, :2]).prod(axis=1))  # of a square of the same area
    for label, name in enumerate(manifest.box_classes):
        quantiles = np.quantile(sides[boxes["label"] == label], [0, 0.5, 1]).tolist()
        result["box_sizes"][name] = {k: round(v, 1) for k, v in zip(("min", "median", "max"), quantiles, strict=True)}
    return result


def _counts(labels: Any, names: list[str]) -> dict[str, int]:
    return dict(zip(names, np.bincount(labels, minlength=len(names)).tolist(), strict=True))
