import csv
import html
import json
import os
import re
import shutil
import subprocess
import time
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pytest
from fabricated import ACCURACY, amend, on_disk, product
from support import cli

from leafgrid import launch
from leafgrid.errors import UserError
from leafgrid.launch.reporting import inspection
from leafgrid.launch.reporting.gather import Study
from leafgrid.launch.results import SWEEP, SweepFile
from leafgrid.storage import Folder
from leafgrid.trainer import lease, runs
from leafgrid.trainer.predictions import Predictions

HOSTILE = ["<script>alert(1)</script>", "=1+1", r"$\nope{x$ 5%", "_a|b&c\x01", "锈病"]
BARE = ("*.safetensors", "*.npz", "*.npy", "*-scores.json")


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.links, self.ids, self.text = set(), [], set(), ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]
        self.ids |= {value for name, value in attributes if name == "id"}

    def handle_data(self, data):
        self.text += data


def exported(page, name):
    with (page.parent / "report-files" / name).open(encoding="utf-8") as file:
        return list(csv.DictReader(file)) if name.endswith(".csv") else file.read()


def seeds_of(folder, run, blocks, seeds, **fields):
    cells = product({"model.attention": blocks, "train.seed": seeds})
    return on_disk(folder, run, cells, without=(*BARE, "metrics.jsonl"), **fields)


@pytest.fixture(scope="module")
def page(classifier_run, tmp_path_factory):
    """Of a grid with hostile names, in which the second block wins by getting every photo but three right."""
    cells = product({"model.attention": ["none", "=2+2"], "optim.schedule": ["a", HOSTILE[2]], "train.seed": range(3)})
    figures = np.random.default_rng(0).normal(np.repeat([0.6, 0.6, 0.9, 0.8], 3), 0.005)
    results = [{ACCURACY: each} for each in figures]
    folder = on_disk(tmp_path_factory.mktemp("grid"), classifier_run, cells, results, name=HOSTILE[0])
    for number in range(len(cells)):
        run = folder / f"run-{number}"
        renamed = dict(zip(json.loads((run / runs.RECORD).read_text())["classes"], HOSTILE, strict=True))
        amend(run / runs.RECORD, {"classes": HOSTILE})
        scores = json.loads((run / "val-scores.json").read_text())
        amend(
            run / "val-scores.json", {k: {renamed[n]: v for n, v in scores[k].items()} for k in ("per_class", "curves")}
        )
        if number >= 6:
            predictions = Predictions.load(Folder.at(run), "val")
            predictions.predicted[:] = np.eye(5)[predictions.labels]
            for at, sureness in (0, 0.6), (1, 0.9), (2, 0.7):
                predictions.predicted[at] = np.roll([1 - sureness, sureness, 0, 0, 0], predictions.labels[at])
            predictions.save(Folder.at(run), "val")
    return launch.report(folder)


@pytest.fixture(scope="module")
def detector_page(detector_run, tmp_path_factory):
    return launch.report(detector_run, out=tmp_path_factory.mktemp("detector"))


def test_the_page_holds_every_section_and_needs_no_other_file(page):
    parsed = Page(page.read_text())
    figures = {"differences", "heat-map", "curves", "confusion", "roc", "pr", "mistakes", "side-by-side", "grad-cam"}
    assert parsed.ids >= {"ablation", "main-effects", "photo-bootstrap", "classes", *figures}
    assert "left-out" not in parsed.ids
    assert all(link.startswith(("data:", "#")) for link in parsed.links)
    assert "Winner on validation: =2+2 / a." in parsed.text
    assert "synthetic leaves" in parsed.text
    for name in figures:
        assert ElementTree.fromstring(exported(page, f"{name}.svg")).tag.endswith("svg")
        assert exported(page, f"{name}.csv")
    assert (page.parent / "report-files/curves.pdf").read_bytes().startswith(b"%PDF")


def test_the_table_and_the_heat_map_hold_the_runs_figures(page):
    results = [json.loads((page.parent / f"run-{number}/result.json").read_text()) for number in (6, 7, 8)]
    best, mean = exported(page, "ablation.csv")[0], np.mean([each[ACCURACY] for each in results])
    assert (float(best[ACCURACY]), best["verdict"]) == (pytest.approx(mean), "better")
    assert int(best["model/parameters"]) == results[0]["model/parameters"]
    assert 0 < float(best["latency seconds"]) < 1
    assert float(exported(page, "heat-map.csv")[0][ACCURACY]) == pytest.approx(mean)
    assert all(f"{mean:.4f}" in exported(page, f"ablation.{suffix}") for suffix in ("md", "tex"))


def test_the_surest_mistakes_come_first(page, packed_leaves):
    sources = [each["source"] for each in packed_leaves.split("val").samples()]
    assert [row["photo"] for row in exported(page, "mistakes.csv")] == [sources[1], sources[2], sources[0]]


def test_side_by_side_shows_the_same_photos_for_baseline_and_winner(page):
    rows = exported(page, "side-by-side.csv")
    theirs, own = ([row["photo"] for row in rows if row["variant"] == name] for name in ("none / a", "'=2+2 / a"))
    assert theirs == own
    assert len(own) == 6


def test_names_stay_text_in_every_format(page):
    parsed = Page(page.read_text())
    assert "script" not in parsed.tags
    assert all(name in parsed.text for name in HOSTILE)
    assert {"'=1+1", HOSTILE[0]} <= {row["class"] for row in exported(page, "classes.csv")}
    for file in (page.parent / "report-files").glob("*.csv"):
        assert not any(cell.startswith("=") for row in csv.reader(file.read_text().splitlines()) for cell in row)
    latex, markdown = exported(page, "classes.tex"), exported(page, "classes.md")
    assert r"\textless{}script\textgreater{}" in latex
    assert r"\$\textbackslash{}nope\{x\$ 5\%" in latex
    assert r"\_a\textbar{}b\&c" in latex
    assert "<" not in markdown
    assert r"\_a\|b&amp;c" in markdown
    assert {HOSTILE[0], HOSTILE[2], "_a|b&c "} <= set(ElementTree.fromstring(exported(page, "roc.svg")).itertext())


def test_a_single_detector_run_is_reported_and_left_as_it_was(detector_page, detector_run):
    assert Page(detector_page.read_text()).ids >= {"ablation", "curves", "confusion", "pr", "mistakes", "grad-cam"}
    result = json.loads((detector_run / runs.RESULT).read_text())
    for name in "ablation.csv", "photo-bootstrap.csv":
        assert float(exported(detector_page, name)[0]["val/map50"]) == pytest.approx(result["val/map50"])
    assert not (detector_run / "report.html").exists()


def test_latency_is_measured_once_and_never_beside_training(page, tmp_path):
    variants, cache = Study.read([Folder.at(page.parent)]).ablation.ranked, Folder.at(tmp_path)
    assert not inspection.latencies(variants, cache, busy=True).seconds
    first = inspection.latencies(variants, cache, busy=False).seconds
    assert (len(first), len(set(first.values()))) == (4, 2)
    assert inspection.latencies(variants, cache, busy=False).seconds == first


def test_a_running_sweep_says_what_is_missing(classifier_run, tmp_path):
    folder = seeds_of(tmp_path, classifier_run, ["none", "ema"], [0, 1])
    for number in range(3):
        (folder / f"run-{number}" / runs.RESULT).unlink()
    shutil.rmtree(folder / "run-3")
    runs.Run(Folder.at(folder / "run-0")).fail("Out of <memory>.")
    with lease.hold(Folder.at(folder / "run-1")):
        text = Page(launch.report(folder).read_text()).text
    for words in "No result yet", "3 of 4 trials have not finished", "Out of <memory>.", "1 running", "Left out":
        assert words in text


def test_a_search_without_a_trial_yet_is_reported_and_printed(tmp_path, capsys):
    empty = SweepFile(
        name="new", method="bayes", metric=ACCURACY, maximize=True, axes=["optim.lr"], baseline={}, entries=[]
    )
    (tmp_path / SWEEP).write_text(empty.model_dump_json())
    launch.status(tmp_path).print()
    assert "No result yet" in capsys.readouterr().out
    assert "No result yet" in launch.report(tmp_path).read_text()


def test_a_url_is_reported_on_without_its_packed_data(classifier_run, tmp_path):
    local = on_disk(tmp_path / "local", classifier_run, product({"model.attention": ["none"]}))
    amend(local / "run-0" / runs.RECORD, {"data": str(tmp_path / "gone"), "leaky": True})
    remote = Folder.at(f"memory://{tmp_path.name}")
    remote.fs.put(str(local), remote.url, recursive=True)
    assert launch.report(remote.url) == f"{remote.url}/report.html"
    parsed = Page(remote.read("report.html").decode())
    assert "confusion" in parsed.ids
    assert "Worst mistakes: the packed data is no longer where the runs read it." in parsed.text
    assert "These figures are leaky" in parsed.text


def test_the_pretrained_blend_is_named(classifier_run, tmp_path):
    folder = seeds_of(tmp_path, classifier_run, ["none", "ema"], [0])
    for number, block in enumerate(("none", "ema")):
        run = runs.Run(Folder.at(folder / f"run-{number}"))
        config = run.config().updated({"model.pretrained": True, "model.attention": block})
        run.folder.write(runs.CONFIG, config.model_dump_json())
        amend(run.folder.local / runs.RECORD, {"identity": run.record().identity | {"model.pretrained": True}})
    assert "In ema, attention is blended" in launch.report(folder).read_text()


def test_a_search_is_drawn_by_its_values(classifier_run, tmp_path):
    cells = [{"optim.lr": rate, "optim.name": name} for rate, name in ((1e-4, "sgd"), (3e-3, "adam"), (0.1, "sgd"))]
    results = [{ACCURACY: 0.5}, {ACCURACY: 0.7}, {ACCURACY: 0.9, "train/stopped_early": 1}]
    page = launch.report(on_disk(tmp_path, classifier_run, cells, results, without=BARE, method="bayes", baseline={}))
    assert [row["stopped early"] for row in exported(page, "search.csv")] == ["false", "false", "true"]
    assert "Best on validation: 0.003 / adam." in page.read_text()
    assert "mathdefault" not in exported(page, "search.svg")


def test_folders_pool_their_seeds_and_share_a_baseline(classifier_run, tmp_path):
    first = seeds_of(tmp_path / "first", classifier_run, ["none", "ema"], [0, 1])
    second = seeds_of(tmp_path / "second", classifier_run, ["ema", "eca"], [1, 2])
    page = tmp_path / "both" / "report.html"
    assert cli("report", first, second, "--out", page.parent).stdout == f"{page}\n"
    rows = {row["variant"]: row for row in exported(page, "ablation.csv")}
    assert {name: row["runs"] for name, row in rows.items()} == {"none": "2", "ema": "3", "eca": "2"}
    assert (rows["none"]["verdict"], rows["ema"]["note"]) == ("baseline", "leaves out 1 with a repeated seed")


def test_variants_that_only_share_a_name_stay_apart(classifier_run, tmp_path):
    folders = [
        on_disk(tmp_path / name, classifier_run, [{"variant": "mine", "optim.lr": rate}], axes=["variant"])
        for name, rate in (("first", 0.1), ("second", 0.2))
    ]
    ablation = Study.read([Folder.at(each) for each in folders]).ablation
    assert [each.name for each in ablation.variants] == ["mine", "mine (second)"]


def test_folders_scored_on_different_data_are_refused(classifier_run, detector_run, tmp_path):
    with pytest.raises(UserError, match="scored on different photos"):
        launch.report(classifier_run, detector_run, out=tmp_path)
    with pytest.raises(UserError, match="neither a sweep nor a run"):
        launch.report(tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("method", ["grid", "random"])
def test_a_thousand_trials_are_reported_in_under_30_seconds(classifier_run, tmp_path, method):
    random = np.random.default_rng(0)
    cells = product({"optim.lr": np.geomspace(1e-4, 0.1, 25).tolist(), "optim.warmup": range(20), "train.seed": [0, 1]})
    if method == "random":
        cells = [{"optim.lr": 10 ** random.uniform(-4, -1), "optim.warmup": random.random()} for _ in range(1000)]
    results = [{ACCURACY: each} for each in random.uniform(0.5, 0.9, 1000)]
    on_disk(tmp_path, classifier_run, cells, results, method=method, baseline=cells[0] if method == "grid" else {})
    began = time.perf_counter()
    cli("report", tmp_path)
    seconds = time.perf_counter() - began
    print(f"{method}: {seconds:.1f} s")
    assert seconds < 30
    assert sum(int(row["runs"]) for row in exported(tmp_path / "report.html", "ablation.csv")) == 1000
    assert "grad-cam" in Page((tmp_path / "report.html").read_text()).ids


def browse(file, profile):
    """The page as Chromium has it once loaded, and what it wrote to the console. No host name resolves."""
    chromium = shutil.which("chromium")
    assert chromium, "Install chromium to run this test."
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    flags = [*flags.split(), "disable-sync", "enable-logging=stderr", "dump-dom", f"user-data-dir={profile}"]
    flags += ["host-resolver-rules=MAP * ~NOTFOUND", *(["no-sandbox"] if os.geteuid() == 0 else [])]
    command = [chromium, *(f"--{flag}" for flag in flags), file.as_uri()]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True)
    return done.stdout, [line for line in done.stderr.splitlines() if ":CONSOLE" in line]


@pytest.mark.slow
@pytest.mark.parametrize("which", ["page", "detector_page"])
def test_a_browser_shows_the_page_without_network_or_errors(which, request, tmp_path):
    page = request.getfixturevalue(which)
    dom, console = browse(page, tmp_path / "first")
    assert console == []
    assert "script" not in Page(dom).tags
    assert which != "page" or html.escape(HOSTILE[0]) in dom

    # The page forbids scripts, so a copy without that policy is asked whether its charts were drawn.
    probe = "<script>onload = () => console.error('drawn', [...document.images].map(i => i.naturalWidth > 0))</script>"
    copy = tmp_path / "copy.html"
    copy.write_text(re.sub("<meta http-equiv[^>]*>", probe, page.read_text()))
    (line,) = browse(copy, tmp_path / "second")[1]
    assert f'"drawn {",".join(["true"] * dom.count("<img "))}"' in line
