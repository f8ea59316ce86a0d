import csv
import json
from dataclasses import asdict

import numpy as np
import pytest
from fabricated import ACCURACY, on_disk, product
from support import TINY, cli

from leafgrid import launch
from leafgrid.errors import UserError
from leafgrid.launch.statistics import ablation_table
from leafgrid.shards.pack import pack
from leafgrid.shards.synthetic import write_synthetic
from leafgrid.storage import Folder
from leafgrid.trainer.inference import Trained
from leafgrid.trainer.predictions import Predictions

CELLS = product({"model.attention": ["none", "ema"], "train.seed": [0, 1]})


def write(file, rows, **options):
    with file.open("w", newline="", encoding="utf-8") as out:
        csv.writer(out, **options).writerows(rows)
    return file


def truth(packed, split):
    own = packed.split(split)
    labels = [packed.manifest.classes[label] for label in own.index["label"]]
    return [[each["source"], label] for each, label in zip(own.samples(), labels, strict=True)]


def true_boxes(packed, scale=1):
    own, names = packed.split("val"), packed.manifest.box_classes
    return [
        [each["source"], names[box["label"]], 0.9, *(box["xyxy"] * scale).tolist()]
        for row, each in enumerate(own.samples())
        for box in own.boxes_of(row)
    ]


def test_a_sweep_is_scored_on_other_photos_once_and_reported(classifier_run, tmp_path, monkeypatch):
    orchard = tmp_path / "orchard"
    write_synthetic(orchard, 20, size=64, seed=7)
    results = [{ACCURACY: 0.5}, {ACCURACY: 0.6}, {ACCURACY: 0.7}, {ACCURACY: 0.9, "train/stopped_early": 1}]
    folder = on_disk(tmp_path / "sweep", classifier_run, CELLS, results, without=["*.npz", "metrics.jsonl"])
    alone, scored = launch.eval(classifier_run, orchard).flat(), launch.eval(folder, orchard)
    assert [row.get("test/accuracy") for row in scored.flat()] == [alone["test/accuracy"]] * 3 + [None]
    assert scored.ablation().best.name == "ema"

    with monkeypatch.context() as patch:
        patch.delattr(Trained, "score")
        assert launch.eval(folder, orchard).flat() == scored.flat()
    assert "Scored on the test photos of orchard" in launch.report(folder).read_text()
    with (folder / "report-files/evaluation-1.csv").open() as file:
        assert float(next(csv.DictReader(file))["eval/accuracy"]) == alone["test/accuracy"]
    printed = cli("eval", folder, "--data", orchard).stdout
    assert "eval/accuracy" in printed
    assert "Best on validation: ema." in printed


def test_a_runs_own_probabilities_score_as_the_run_did(classifier_run, packed_leaves, tmp_path):
    saved, classes = Predictions.load(Folder.at(classifier_run), "val"), packed_leaves.manifest.classes
    rows = [
        [*photo, *each[::-1].tolist()] for photo, each in zip(truth(packed_leaves, "val"), saved.predicted, strict=True)
    ]
    file = write(tmp_path / "theirs.csv", [["image", "label", *classes[::-1]], *rows[::-1]])
    figures, result = launch.eval(file, packed_leaves.folder.url).flat(), launch.status(classifier_run).rows[0].flat()
    for name in ACCURACY, "val/f1", "val/auc":
        assert figures[name] == pytest.approx(result[name])


def test_the_true_label_is_not_scored_when_a_classs_column_is_missing(packed_leaves, tmp_path):
    rows = [[*each, 0.5] for each in truth(packed_leaves, "test")]
    with pytest.raises(UserError, match="It lacks blight, healthy, mildew, scab"):
        launch.eval(write(tmp_path / "a.csv", [["photo", "label", "rust"], *rows]), packed_leaves.folder.url)


def test_the_lines_of_predict_are_read_back(classifier_run, leaves, packed_leaves, tmp_path):
    predictions = list(launch.predict(classifier_run, leaves))
    file = tmp_path / "own.jsonl"
    file.write_text("".join(json.dumps(asdict(each)) + "\n" for each in predictions))
    said = {each.path: each.label for each in predictions}
    expected = np.mean([said[str(leaves / photo)] == label for photo, label in truth(packed_leaves, "test")])
    assert launch.eval(file, packed_leaves.folder.url).flat()["test/accuracy"] == pytest.approx(expected)


def test_another_tools_seeds_join_the_table_as_one_variant(classifier_run, packed_leaves, tmp_path):
    folder = on_disk(tmp_path / "sweep", classifier_run, CELLS, [{ACCURACY: 0.5}] * 4, without=["*.safetensors"])
    rows, count = truth(packed_leaves, "val") + truth(packed_leaves, "test"), len(packed_leaves.split("val"))
    for seed in 0, 1, 1:
        wrong = [[photo, "rust" if label == "scab" else "scab"] for photo, label in rows[: seed + 1]]
        file = write(tmp_path / "theirs.csv", [["photo", "prediction"], *wrong, *rows[seed + 1 :]])
        launch.eval(file, packed_leaves.folder.url, into=folder, name="../=their net", seed=seed)
    results = launch.status(folder)
    header, (best, *_) = ablation_table(results)
    best = dict(zip(header, best, strict=True))
    assert (best["variant"], best["runs"], best["test/accuracy"]) == ("../=their net", 2, 1)
    assert best["difference"] == pytest.approx(0.5 - 1.5 / count)
    assert len(results.rows) == 4
    assert "val/auc" not in results.outside[0].status.metrics
    assert "../=their net does better than none" in launch.report(folder).read_text()


def test_a_file_is_scored_and_shown_on_the_fold_of_the_run_that_it_joins(leaves, tmp_path):
    packed, run = pack([leaves], tmp_path / "packed", launch.PackOptions(folds=3)), tmp_path / "run"
    launch.train("incept-ema-densenet", packed.folder.url, run, TINY | {"data.fold": 2, "wandb.mode": "disabled"})
    rows = [
        row for row, fold in zip(truth(packed, "train"), packed.split("train").index["fold"], strict=True) if fold == 2
    ]
    file = write(tmp_path / "theirs.csv", [["photo", "prediction"], *rows])
    with pytest.raises(UserError, match="no trial of fold 1"):
        launch.eval(file, packed.folder.url, into=run, fold=1)
    assert launch.eval(file, packed.folder.url, into=run).flat()[ACCURACY] == 1
    launch.report(run)
    with (run / "report-files/side-by-side.csv").open() as shown:
        assert {(row["photo"], row["true"]) for row in csv.DictReader(shown)} <= set(map(tuple, rows))


def test_scores_on_other_data_do_not_join_a_table(classifier_run, packed_lesions, tmp_path):
    file = write(tmp_path / "theirs.csv", [["photo", "prediction"]])
    with pytest.raises(UserError, match="scored on other photos"):
        launch.eval(file, packed_lesions.folder.url, into=classifier_run)


def test_a_spreadsheets_form_of_the_table_scores_the_same(packed_leaves, tmp_path):
    rows = [["C:\\data\\" + photo.replace("/", "\\"), label.upper()] for photo, label in truth(packed_leaves, "test")]
    file = write(tmp_path / "a.csv", [["\ufeffMy results"], [], ["File", "Predicted Label"], *rows], delimiter=";")
    assert launch.eval(file, packed_leaves.folder.url).flat()["test/accuracy"] == 1


def test_photos_with_one_file_name_are_found_as_unpack_names_them(leaves, tmp_path):
    for kind in (each for each in leaves.iterdir() if each.is_dir()):
        (tmp_path / "source" / kind.name).mkdir(parents=True)
        for number, photo in enumerate(kind.iterdir()):
            (tmp_path / "source" / kind.name / f"{number}.jpg").write_bytes(photo.read_bytes())
    packed = pack([tmp_path / "source"], tmp_path / "packed")
    launch.unpack(packed.folder.url, tmp_path / "out")
    rows = [[photo, photo.parent.name] for photo in (tmp_path / "out/val").glob("*/*.jpg")]
    assert any("-" in photo.name for photo, _ in rows)
    file = write(tmp_path / "a.csv", [["photo", "prediction"], *rows])
    assert launch.eval(file, packed.folder.url).flat()[ACCURACY] == 1


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda rows: rows[1:], "no prediction for 1 of the"),
        (lambda rows: [[rows[0][0], "rusty"], *rows[1:]], "line 2: Unknown class 'rusty'. Did you mean 'rust'"),
        (lambda rows: [[rows[0][0], "other"], *rows], "line 3: .* already has another prediction"),
        (lambda rows: [["nobody.jpg", "rust"]], "no column that names photos"),
    ],
)
def test_bad_tables_are_refused_with_their_line(packed_leaves, tmp_path, spoil, message):
    file = write(tmp_path / "a.csv", [["photo", "prediction"], *spoil(truth(packed_leaves, "test"))])
    with pytest.raises(UserError, match=message):
        launch.eval(file, packed_leaves.folder.url)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"path": "a.jpg", "scores": {"rust": 3.5}}', "line 2: the score 3.5 is not from 0 to 1"),
        ('{"path": "a.jpg", "scores": {"rust": NaN}}', "line 2: nan is not a plain number"),
        ('{"path": "a.jpg"', "line 2: not valid JSON"),
        ("7", "line 2: expected an object with `path`"),
    ],
)
def test_bad_json_is_refused_with_its_line(packed_leaves, tmp_path, line, message):
    (tmp_path / "a.jsonl").write_text(f"\n{line}\n")
    with pytest.raises(UserError, match=message):
        launch.eval(tmp_path / "a.jsonl", packed_leaves.folder.url)


def test_boxes_at_another_scale_need_their_size(packed_lesions, tmp_path):
    header, data = ["photo", "label", "score", "xmin", "ymin", "xmax", "ymax"], packed_lesions.folder.url
    assert launch.eval(write(tmp_path / "a.csv", [header, *true_boxes(packed_lesions)]), data).flat()["val/map"] == 1
    for scale, message in (4, "lies outside"), (1 / 64, "look like fractions"):
        rows = true_boxes(packed_lesions, scale)
        with pytest.raises(UserError, match=message):
            launch.eval(write(tmp_path / "a.csv", [header, *rows]), data)
        sized = [[*header, "width", "height"], *([*row, 64 * scale, 64 * scale] for row in rows)]
        assert launch.eval(write(tmp_path / "a.csv", sized), data).flat()["val/map"] == 1


def test_boxes_on_the_original_photos_are_shrunk_as_the_photos_were(lesions, packed_lesions, tmp_path):
    small = pack([lesions], tmp_path / "small", launch.PackOptions(max_side=32))
    rows = [[lesions / photo, *rest] for photo, *rest in true_boxes(small, 2)]
    file = write(tmp_path / "a.csv", [["photo", "label", "score", "x1", "y1", "x2", "y2"], *rows])
    assert launch.eval(file, small.folder.url).flat()["val/map"] == 1


def test_coco_results_score_as_pycocotools_scores_them(packed_lesions, tmp_path):
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    launch.unpack(packed_lesions.folder.url, tmp_path / "coco", "coco")
    annotations, file, random = (
        tmp_path / "coco/annotations/instances_val.json",
        tmp_path / "a.json",
        np.random.default_rng(0),
    )
    results = [
        {key: each[key] for key in ("image_id", "category_id")}
        | {"bbox": (each["bbox"] * random.uniform(0.93, 1.07, 4)).tolist(), "score": random.random()}
        for each in json.loads(annotations.read_text())["annotations"] * 2
    ]
    file.write_text(json.dumps(results))
    with pytest.raises(UserError, match="--annotations"):
        launch.eval(file, packed_lesions.folder.url)
    figures = launch.eval(file, packed_lesions.folder.url, annotations=annotations).flat()
    theirs = COCOeval(known := COCO(annotations), known.loadRes(results), "bbox")
    theirs.evaluate()
    theirs.accumulate()
    theirs.summarize()
    assert 0 < figures["val/map"] < figures["val/map50"]
    assert [figures["val/map"], figures["val/map50"]] == pytest.approx(theirs.stats[:2])
