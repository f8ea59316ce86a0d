"""The real W&B client against a server on loopback, which keeps what it is sent."""

import gzip
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import threading
import time
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import quote, unquote

import psutil
import pytest
from support import LEAFGRID, TINY, cli, wait_for, wandb_records, words

from leafgrid import launch
from leafgrid.config import Config
from leafgrid.errors import RunError, UserError
from leafgrid.launch.results import SWEEP, Entry, Results, SweepFile
from leafgrid.launch.statistics import ablation_table
from leafgrid.launch.tracking import log_summary, tracked
from leafgrid.storage import Folder
from leafgrid.trainer import lease
from leafgrid.trainer.tracking import Card

KEY = "0123456789abcdef" * 2 + "5ec2e7aa"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.reply({}, 405)

    def do_PUT(self):
        self.server.files[unquote(self.path).removeprefix("/upload/")] = self.body()
        self.reply({})

    def do_POST(self):
        request = json.loads(self.body() or "{}")
        if self.server.refuses:
            return self.reply({"errors": [{"message": "user is not logged in"}]}, 401)
        if self.path.endswith("/file_stream"):
            run = self.server.runs[self.path.split("/")[-2]]
            run.rows += map(json.loads, request.get("files", {}).get("wandb-history.jsonl", {}).get("content", []))
            for summary in request.get("files", {}).get("wandb-summary.json", {}).get("content", []):
                run.summary = json.loads(summary)
            run.exit_code = request.get("exitcode", run.exit_code)
            return self.reply({})
        answer = getattr(self.server, re.search(r"(?:query|mutation) (\w+)", request["query"])[1], lambda _: {})
        self.reply({"data": answer(request.get("variables") or {})})

    def body(self):
        content = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        return gzip.decompress(content) if self.headers.get("Content-Encoding") == "gzip" else content

    def reply(self, content, status=200):
        encoded = json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(encoded)))
        self.end_headers()
        self.wfile.write(encoded)

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    """It appends every row that it gets, so a row sent twice shows. Capitalised methods are GraphQL operations."""

    allow_reuse_address = True
    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.runs = defaultdict(lambda: SimpleNamespace(fields={}, rows=[], summary={}, exit_code=None))
        self.files, self.artifacts, self.refuses = {}, {}, False
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def go_down(self):
        self.shutdown()
        self.server_close()

    def come_back(self):
        self.socket = socket.socket()
        self.server_bind()
        self.server_activate()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def epochs(self, run):
        return [row["epoch"] for row in self.runs[run].rows if "epoch" in row] if run in self.runs else []

    def target(self, name):
        return {"uploadUrl": f"{self.url}/upload/{quote(name)}", "uploadHeaders": []}

    def Viewer(self, _):
        return {"viewer": {"id": "1", "entity": "orchard", "username": "ann", "flags": "{}", "teams": {"edges": []}}}

    def UpsertBucket(self, given):
        name = given.get("name") or given["id"]
        fields = self.runs[name].fields
        fields |= {key: value for key, value in given.items() if value}
        project = {"name": fields["project"], "entity": {"name": fields.get("entity", "orchard")}}
        bucket = {"id": name, "name": name, "displayName": fields.get("displayName"), "project": project}
        return {"upsertBucket": {"bucket": bucket | {"sweepName": fields.get("sweep")}}}

    def RunResumeStatus(self, given):
        if given["name"] not in self.runs:
            return {"model": {"bucket": None}}
        run = self.runs[given["name"]]
        bucket = {
            "id": given["name"],
            "name": given["name"],
            "historyLineCount": len(run.rows),
            "historyTail": json.dumps([json.dumps(row) for row in run.rows[-1:]]),
            "summaryMetrics": json.dumps(run.summary),
            "config": run.fields["config"],
            "wandbConfig": '{"t": {}}',
        }
        return {"model": {"bucket": bucket | {"logLineCount": 0, "eventsLineCount": 0, "eventsTail": "[]"}}}

    def CreateRunFiles(self, given):
        files = [{"name": name} | self.target(f"{given['run']}/{name}") for name in given["files"]]
        return {"createRunFiles": {"runID": given["run"], "uploadHeaders": [], "files": files}}

    def ArtifactType(self, _):
        return {"project": None}

    def ArtifactByID(self, given):
        empty = dict.fromkeys(["description", "metadata", "historyStep", "commitHash", "updatedAt"])
        figures = dict.fromkeys(["versionIndex", "ttlDurationSeconds", "size", "fileCount"], 0)
        artifact = {
            "id": given["id"],
            "artifactSequence": {"name": given["id"], "project": None},
            "artifactType": {"name": self.artifacts[given["id"]]["artifactTypeName"]},
            "digest": self.artifacts[given["id"]]["digest"],
            "state": "COMMITTED",
            "createdAt": "2020-01-01T00:00:00",
        }
        return {"artifact": artifact | empty | figures | {"ttlIsInherited": False, "tags": [], "aliases": []}}

    def CreateArtifact(self, given):
        name = given["input"]["artifactCollectionName"]
        self.artifacts[name] = given["input"]
        return {"createArtifact": {"artifact": {"id": name, "state": "PENDING", "artifactSequence": {}}}}

    def CreateArtifactManifest(self, given):
        file = self.target(f"{given['artifactID']}/manifest")
        return {"createArtifactManifest": {"artifactManifest": {"id": given["artifactID"], "file": file}}}

    def CreateArtifactFiles(self, given):
        edges = [
            {"node": self.target(f"{file['artifactID']}/{file['name']}") | {"artifact": {"id": file["artifactID"]}}}
            for file in given["input"]["artifactFiles"]
        ]
        return {"createArtifactFiles": {"files": {"edges": edges}}}

    def CommitArtifact(self, given):
        self.artifacts[given["artifactID"]]["committed"] = True
        return {"commitArtifact": {"artifact": {"id": given["artifactID"]}}}


@pytest.fixture
def server(classifier_run, monkeypatch):
    """The user is logged in to it. It waits for `classifier_run`, which must be trained before that."""
    server = Server()
    monkeypatch.setenv("WANDB_BASE_URL", server.url)
    monkeypatch.setenv("WANDB_API_KEY", KEY)
    yield server
    server.go_down()


@pytest.fixture
def run(classifier_run, tmp_path):
    return shutil.copytree(classifier_run, tmp_path / "run")


def id_of(folder):
    return Card.read(Folder.at(folder)).id


def rewind(folder):
    """Leaves the folder as it was after its first epoch. Returns a function that finishes it."""
    kept = {name: (folder / name).read_text() for name in ("metrics.jsonl", "result.json")}
    (folder / "result.json").unlink()
    (folder / "metrics.jsonl").write_text(kept["metrics.jsonl"].splitlines(keepends=True)[0])
    return lambda: [Folder.at(folder).write(name, content) for name, content in kept.items()]


def sweep_of(classifier_run, folder):
    entries = []
    for number, attention in enumerate(["none", "ema"]):
        copy = Folder.at(shutil.copytree(classifier_run, folder / attention))
        Card.read(copy).model_copy(update={"id": f"trial{number}", "group": "pair"}).write(copy)
        entries.append(Entry(run=attention, values={"model.attention": attention}))
    fields = {"metric": "val/accuracy", "maximize": True, "baseline": {"model.attention": "none"}}
    sweep = SweepFile(name="pair", axes=["model.attention"], entries=entries, **fields)
    (folder / SWEEP).write_text(sweep.model_dump_json())
    return folder


def holds_the_key(folder):
    return [path for path in Path(folder).rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()]


def uploaders():
    return [each for each in psutil.Process().children() if "tracking_upload" in " ".join(each.cmdline())]


def test_sync_of_a_copied_sweep_can_be_repeated_while_it_runs(server, classifier_run, tmp_path):
    folder = sweep_of(classifier_run, tmp_path / "sweep")
    finish = rewind(folder / "ema")
    with lease.hold(Folder.at(folder / "ema")):
        assert launch.sync(folder).uploaded == 3
    assert (server.epochs("trial0"), server.epochs("trial1")) == ([1, 2], [1])
    assert (server.runs["trial0"].exit_code, server.runs["trial1"].exit_code) == (0, None)

    finish()
    outcome = launch.sync(f"local://{folder}")
    assert (outcome.uploaded, outcome.unchanged) == (2, 1)
    assert server.epochs("trial0") == server.epochs("trial1") == [1, 2]
    assert set(server.runs) == {"trial0", "trial1", id_of(folder)}
    assert {each.fields["groupName"] for each in server.runs.values()} == {"pair"}

    result, sent = json.loads((folder / "ema" / "result.json").read_text()), server.runs["trial1"]
    assert {name: sent.summary[name] for name in result} == pytest.approx(result)
    assert f"trial1/{sent.summary['val/samples']['filenames'][0]}" in server.files
    assert server.files["model-trial1/model.safetensors"] == (classifier_run / "model.safetensors").read_bytes()
    assert server.artifacts["model-trial1"]["committed"]
    table = json.loads(server.files[f"{id_of(folder)}/{server.runs[id_of(folder)].summary['ablation']['path']}"])
    assert (table["columns"], table["data"]) == ablation_table(Results.read(Folder.at(folder)))
    assert not holds_the_key(folder)


def test_a_sweep_keeps_one_offline_summary_run_with_its_latest_table(classifier_run, tmp_path):
    folder = sweep_of(classifier_run, tmp_path / "sweep")
    finish = rewind(folder / "ema")
    log_summary(Results.read(Folder.at(folder)))
    first = id_of(folder)
    finish()
    log_summary(results := Results.read(Folder.at(folder)))
    records = wandb_records(folder)
    (described,) = (record["run"] for record in records if record["type"] == "run")
    assert (described["run_id"], described["run_group"], described["job_type"]) == (first, "pair", "summary")
    (row,) = (record["history"]["item"] for record in records if record["type"] == "history")
    (path,) = folder.glob(f"wandb/*/files/{row['ablation.path']}")
    table = json.loads(path.read_text())
    assert (table["columns"], table["data"]) == ablation_table(results)


def test_sync_without_a_login_says_how_to_log_in(server, run, monkeypatch):
    monkeypatch.delenv("WANDB_API_KEY")
    with pytest.raises(UserError, match="wandb login"):
        launch.sync(run)
    assert not server.runs


def test_sync_of_a_folder_without_runs_is_refused(tmp_path):
    with pytest.raises(UserError, match="neither a sweep nor a run"):
        launch.sync(tmp_path)


def test_sync_to_a_dead_port_names_the_server(server, run):
    server.go_down()
    with pytest.raises(RunError, match=f"{server.url} does not answer"):
        launch.sync(run)


@pytest.mark.slow
def test_sync_with_a_refused_key_fails_and_marks_nothing_as_sent(server, run):
    server.refuses = True
    with pytest.raises(RunError, match="not logged in"):
        launch.sync(run)
    server.refuses = False
    assert launch.sync(run).uploaded == 1
    assert launch.sync(run, again=True).uploaded == 1
    assert server.epochs(id_of(run)) == [1, 2]
    assert len(server.runs[id_of(run)].rows) == 3


def test_a_run_trains_with_the_server_dead_and_says_how_to_sync(server, packed_leaves, tmp_path, capsys):
    server.go_down()
    launch.train("incept-ema-densenet", packed_leaves.folder.url, tmp_path / "run", TINY)
    (line,) = (line for line in capsys.readouterr().err.splitlines() if "W&B" in line)
    assert line.endswith(f"leafgrid sync {tmp_path / 'run'}")
    assert wandb_records(tmp_path / "run")[-1]["exit"]["exit_code"] == 0
    assert not holds_the_key(tmp_path)
    assert not uploaders()


@pytest.mark.slow
def test_a_server_that_never_replies_holds_the_command_for_seconds_only(server, run, capsys):
    server.shutdown()  # Its port still takes connections.
    began = time.monotonic()
    with tracked(Folder.at(run), Config()):
        assert time.monotonic() - began < 1
    assert time.monotonic() - began < 8
    assert "does not answer" in capsys.readouterr().err


@pytest.mark.slow
def test_an_outage_in_the_middle_holds_nothing_up_and_loses_nothing(server, run, capsys):
    finish = rewind(run)
    with tracked(Folder.at(run), Config()):
        with lease.hold(Folder.at(run)):
            wait_for(lambda: server.epochs(id_of(run)) == [1])
            server.go_down()
            finish()
        ended = time.monotonic()
    assert time.monotonic() - ended < 3
    assert "leafgrid sync" in capsys.readouterr().err
    assert not uploaders()
    assert not list(run.glob("wandb/lease-*"))

    server.come_back()
    launch.sync(run)
    assert list(server.runs) == [id_of(run)]
    assert (server.epochs(id_of(run)), server.runs[id_of(run)].exit_code) == ([1, 2], 0)


@pytest.mark.slow
def test_a_killed_online_run_continues_as_the_same_wandb_run(server, packed_leaves, tmp_path):
    out = tmp_path / "run"
    command = ["train", "incept-ema-densenet", "--data", packed_leaves.folder.url, "--out", out]
    command += words(TINY | {"train.epochs": 30})
    with subprocess.Popen([LEAFGRID, *command], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        wait_for(lambda: (out / "wandb" / "uploaded.json").exists())
        children = psutil.Process(process.pid).children()
        process.kill()
    assert not (out / "result.json").exists()
    wait_for(lambda: all(not each.is_running() or each.status() == psutil.STATUS_ZOMBIE for each in children))
    assert f"W&B: {server.url}/orchard/leafgrid" in cli(*command).stderr
    assert list(server.runs) == [id_of(out)]
    assert server.epochs(id_of(out)) == list(range(1, 31))


@pytest.mark.slow
def test_train_is_a_program_for_wandb_agent(server, packed_leaves, tmp_path):
    (tmp_path / "config.yaml").write_text("wandb_version: 1\noptim.lr: {value: 0.002}\n")
    agent = {"SWEEP_ID": "sweep1", "RUN_ID": "run1", "PROJECT": "pears", "SWEEP_PARAM_PATH": tmp_path / "config.yaml"}
    environment = os.environ | {f"WANDB_{name}": str(value) for name, value in agent.items()}
    keys = [f"--{key}={value}" for key, value in (TINY | {"optim.lr": 0.002, "data.fold": None}).items()]
    data = packed_leaves.folder.url
    cli("train", "incept-ema-densenet", "--data", data, "--out", tmp_path / "runs", *keys, env=environment)
    assert [path.name for path in (tmp_path / "runs").iterdir()] == list(server.runs) == ["run1"]
    sent = server.runs["run1"]
    assert (sent.fields["sweep"], sent.fields["project"], sent.exit_code) == ("sweep1", "pears", 0)
    assert json.loads(sent.fields["config"])["optim"]["value"]["lr"] == 0.002
    assert server.epochs("run1") == [1, 2]
    assert not holds_the_key(tmp_path)


@pytest.mark.slow
def test_wandb_sync_sends_a_copied_offline_run_whose_original_is_gone(server, packed_leaves, tmp_path):
    launch.train("incept-ema-densenet", packed_leaves.folder.url, tmp_path / "run", TINY | {"wandb.mode": "offline"})
    assert not server.runs
    moved = (tmp_path / "run").rename(tmp_path / "moved")
    subprocess.run([sys.executable, "-m", "wandb", "sync", moved / "wandb"], cwd=tmp_path, check=True, timeout=120)
    assert server.epochs(id_of(moved)) == [1, 2]
    assert server.artifacts[f"model-{id_of(moved)}"]["committed"]
    assert f"{id_of(moved)}/{server.runs[id_of(moved)].summary['val/per_class']['path']}" in server.files
    launch.sync(moved)
    assert server.epochs(id_of(moved)) == [1, 2]


def test_a_mistyped_option_of_train_is_named(tmp_path):
    done = cli("train", "incept-ema-densenet", "--data=a", "--out=b", "--adress", status=2, cwd=tmp_path)
    assert "No such option: --adress" in done.stderr
