import contextlib
import socket
import socketserver
import threading

import pytest
import s3fs
import torch
from support import TINY, iterate_batches

from leafgrid import launch
from leafgrid.config import Config
from leafgrid.errors import UserError
from leafgrid.shards.loading.loader import Loader
from leafgrid.shards.packed import PackedSet
from leafgrid.shards.transforms.pipeline import UNIT
from leafgrid.shards.view import Samples


def epoch(packed):
    config = Config().updated({"data.size": 32, "train.batch": 7, "data.cache_gb": 0})
    with contextlib.closing(
        Loader(Samples.of(packed, "train", "classify"), config, UNIT, torch.device("cpu"))
    ) as loader:
        return torch.cat([batch.images for batch in iterate_batches(loader, 0)])


@contextlib.contextmanager
def dropping_proxy(port, drops):
    """Passes requests to `port`, but hangs up halfway through the first `drops` replies from a shard."""
    dropped = []

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            request = self.request.recv(65536)
            with socket.create_connection(("127.0.0.1", port)) as server:
                server.sendall(request)
                reply = b"".join(iter(lambda: server.recv(65536), b""))
            if b".tar" in request and len(dropped) < drops:
                dropped.append(request)
                reply = reply[: len(reply) // 2]
            self.request.sendall(reply)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        yield proxy.server_address[1], dropped
        proxy.shutdown()


def test_a_dropped_connection_loses_and_repeats_no_sample(leaves, packed_leaves, s3, s3_server, monkeypatch):
    assert launch.pack(leaves, s3).manifest.fingerprint == packed_leaves.manifest.fingerprint
    with dropping_proxy(s3_server.port, drops=45) as (port, dropped):
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{port}")
        s3fs.S3FileSystem.clear_instance_cache()
        assert torch.equal(epoch(PackedSet.open(s3)), epoch(packed_leaves))
    assert len(dropped) == 45


def test_a_run_reads_from_and_writes_to_s3(leaves, classifier_run, s3):
    launch.pack(leaves, f"{s3}/data")
    result = launch.train("incept-ema-densenet", f"{s3}/data", f"{s3}/run", TINY)
    assert launch.status(f"{s3}/run").rows[0].status.metrics == result
    assert launch.eval(f"{s3}/run", f"{s3}/data").flat() == launch.eval(classifier_run, f"{s3}/data").flat()
    with pytest.raises(UserError, match="does not exist"):
        launch.train("incept-ema-densenet", f"{s3}/nothing", f"{s3}/other", TINY)


def test_a_url_never_runs_a_shell(tmp_path):
    for url in f"pipe:touch {tmp_path}/ran", f"pipe://touch {tmp_path}/ran":
        with pytest.raises(UserError):
            launch.inspect(url)
    assert not (tmp_path / "ran").exists()
