import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from importlib.metadata import version

import pytest
from support import cli, free_port

from leafgrid import launch
from leafgrid.storage import Folder

KEY = "0123456789abcdef" * 2 + "5ec2e7aa"


class WandbServer(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        known = {"data": {"viewer": {"id": "1", "entity": "orchard", "username": "ann", "teams": {"edges": []}}}}
        body = json.dumps(known if self.server.accepts else {"errors": [{"message": f"{KEY} is unknown"}]}).encode()
        self.send_response(200 if self.server.accepts else 401)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_POST

    def log_message(self, *_):
        pass


@pytest.fixture
def wandb_server(monkeypatch):
    with HTTPServer(("127.0.0.1", 0), WandbServer) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("WANDB_API_KEY", KEY)
        yield server
        server.shutdown()


def by_name(printed):
    return {check["name"]: check for check in json.loads(printed)}


def test_this_machine_is_checked_and_only_what_is_wrong_fails(tmp_path, wandb_server):
    wandb_server.accepts = False
    done = cli("doctor", "--data", tmp_path / "absent", "--out", tmp_path / "new/sweep", "--json", status=1)
    checks = by_name(done.stdout)
    assert {name for name, check in checks.items() if not check["ok"]} == {"data", "W&B"}
    assert f"torch {version('torch')}" in checks["versions"]["detail"]
    assert "summed 16 MiB" in checks["all-reduce"]["detail"]
    assert checks["output"]["where"] == socket.gethostname() and list(tmp_path.iterdir()) == []
    assert "wandb login" in checks["W&B"]["detail"] and KEY not in done.stdout + done.stderr


def test_a_cluster_that_does_not_answer_is_a_failed_check(wandb_server):
    wandb_server.accepts = True
    cluster, wandb = launch.doctor(f"127.0.0.1:{free_port()}")
    assert not cluster.ok and "No Ray cluster answers" in cluster.detail
    assert wandb.ok and wandb.detail.startswith("logged in")
    (job,) = launch.doctor(f"http://127.0.0.1:{free_port()}")
    assert not job.ok


@pytest.mark.slow
def test_a_store_is_read_and_written_and_no_login_is_not_a_fault(s3):
    Folder.at(s3).write("leaves/rust/1.jpg", "x")
    checks = by_name(cli("doctor", "--data", f"{s3}/leaves", "--out", f"{s3}/runs", "--json").stdout)
    assert checks["data"]["ok"] and checks["output"]["ok"] and "not logged in" in checks["W&B"]["detail"]
    assert Folder.at(s3).names() == ["leaves"]
