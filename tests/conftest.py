import os
import uuid

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_environment(tmp_path_factory):
    """No test touches the user's caches or W&B account."""
    root = tmp_path_factory.mktemp("home")
    for name in [name for name in os.environ if name.startswith(("WANDB_", "RAY_", "SLURM_"))]:
        del os.environ[name]
    os.environ["NETRC"] = str(root / "netrc")
    for name in "LEAFGRID_CACHE", "LEAFGRID_SCRATCH", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR":
        os.environ[name] = str(root / name.lower())
    os.environ["WANDB_ERROR_REPORTING"] = "false"


def _synthetic(tmp_path_factory, task, count):
    from leafgrid.shards.synthetic import write_synthetic

    folder = tmp_path_factory.mktemp(task) / "leaves"
    write_synthetic(folder, count, task=task, size=64)
    return folder


def _packed(source):
    from leafgrid.shards.pack import pack

    return pack([source], source.with_name("packed"))


@pytest.fixture(scope="session")
def leaves(tmp_path_factory):
    """Class folders of 100 synthetic leaves."""
    return _synthetic(tmp_path_factory, "classify", 100)


@pytest.fixture(scope="session")
def lesions(tmp_path_factory):
    """A YOLO set of 60 synthetic leaves."""
    return _synthetic(tmp_path_factory, "detect", 60)


@pytest.fixture(scope="session")
def packed_leaves(leaves):
    return _packed(leaves)


@pytest.fixture(scope="session")
def packed_lesions(lesions):
    return _packed(lesions)


@pytest.fixture(scope="session")
def classifier_run(packed_leaves, tmp_path_factory):
    """The folder of a finished run. Leave it as it is."""
    from support import TINY

    from leafgrid import launch

    out = tmp_path_factory.mktemp("runs") / "classifier"
    launch.train("incept-ema-densenet", packed_leaves.folder.url, out, TINY)
    return out


@pytest.fixture(scope="session")
def detector_run(packed_lesions, tmp_path_factory):
    """The folder of a finished run. Leave it as it is."""
    from support import TINY_DETECTOR

    from leafgrid import launch

    out = tmp_path_factory.mktemp("runs") / "detector"
    launch.train("yolov5-cbam-c3tr", packed_lesions.folder.url, out, TINY_DETECTOR)
    return out


@pytest.fixture(scope="session")
def s3_server():
    from support import S3Server

    with S3Server() as server:
        yield server


@pytest.fixture
def s3(s3_server, monkeypatch):
    """The URL of a new folder on a real S3 server on loopback."""
    import s3fs

    for name, value in s3_server.environment.items():
        monkeypatch.setenv(name, value)
    s3fs.S3FileSystem.clear_instance_cache()
    return f"s3://{s3_server.bucket}/{uuid.uuid4().hex}"
