"""What tests in several folders share."""

import contextlib
import json
import socket
import subprocess
import sys
import time
from pathlib import Path

TINY = {"model.blocks": [1, 1], "model.growth": 8, "data.size": 32, "train.epochs": 2, "train.batch": 16}
TINY_DETECTOR = {"model.name": "yolov5n", "data.size": 64, "train.epochs": 2, "train.batch": 8}
LEAFGRID = str(Path(sys.executable).with_name("leafgrid"))


def words(settings):
    return [f"{key}={json.dumps(value)}" for key, value in settings.items()]


def cli(*arguments, status=0, **options):
    done = subprocess.run([LEAFGRID, *map(str, arguments)], capture_output=True, text=True, timeout=600, **options)
    assert done.returncode == status, done.stderr
    return done


def iterate_batches(loader, *arguments, **options):
    """`loader.training`, transformed into model inputs."""
    for raw in loader.training(*arguments, **options):
        yield loader.transform.apply(raw.pixels, raw.table.to(loader.device), raw.size)


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)
    return value


def wandb_records(run_folder):
    """The records of the folder's one offline W&B run, read by W&B's own reader."""
    (log,) = Path(run_folder).glob("wandb/offline-run-*/*.wandb")
    command = [Path(sys.executable).with_name("wandb"), "leet", "inspect", "--json", log]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    return [json.loads(line) for line in lines]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class S3Server(contextlib.AbstractContextManager):
    """moto's server, with one bucket. `prefix` is a command to run it under."""

    bucket = "leaves"

    def __init__(self, host="127.0.0.1", prefix=()):
        self.port = free_port()
        self.environment = {
            "AWS_ENDPOINT_URL": f"http://{host}:{self.port}",
            "AWS_ACCESS_KEY_ID": "testing",
            "AWS_SECRET_ACCESS_KEY": "s3-secret-for-tests",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        command = [*prefix, sys.executable, "-m", "moto.server", "-H", host, "-p", str(self.port)]
        self._process = subprocess.Popen(command, stderr=subprocess.DEVNULL, stdout=subprocess.DEVNULL)
        request = f"urllib.request.Request('http://{host}:{self.port}/{self.bucket}', method='PUT')"
        make_bucket = [*prefix, sys.executable, "-c", f"import urllib.request; urllib.request.urlopen({request})"]
        wait_for(lambda: time.sleep(0.3) or subprocess.run(make_bucket, capture_output=True).returncode == 0)

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()
