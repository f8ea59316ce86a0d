from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from leafgrid.config import KEYS, Config, parse_overrides
from leafgrid.errors import UserError
from leafgrid.storage import Folder
from leafgrid.trainer.runs import digest, identity


def typed(*words):
    return Config().updated(parse_overrides(words))


@pytest.mark.parametrize(
    ("word", "key", "value"),
    [
        ("optim.lr=1e-4", "optim.lr", 1e-4),
        ("model.attention=None", "model.attention", "none"),
        ("Model.Attention=EMA", "model.attention", "ema"),
        ("model.blocks=2,3", "model.blocks", [2, 3]),
        ("model.attention_at=stage2", "model.attention_at", ["stage2"]),
        ("model.attention_args.floor=1e-4", "model.attention_args.floor", 1e-4),
        ("train.epochs=010", "train.epochs", 10),
        ("cluster.workers=2:4", "cluster.workers", [2, 4]),
        ("cluster.workers=2-4", "cluster.workers", [2, 4]),
    ],
)
def test_values_mean_what_was_typed(word, key, value):
    assert typed(word).flat()[key] == value


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("train.epoch=3", "Did you mean 'train.epochs'"),
        ("epochs=3", "Did you mean 'train.epochs'"),
        ("train.epochs=0", "train.epochs=0"),
        ("optim.lr=.nan", "optim.lr=nan"),
        ("train.zero=4", "train.zero=4"),
        ("train.epochs", "KEY=VALUE"),
        ("model.blocks=[1,", "not valid YAML"),
    ],
)
def test_a_mistake_is_named(word, message):
    with pytest.raises(UserError, match=message):
        typed(word)


@given(st.sampled_from(KEYS), st.text(max_size=8) | st.sampled_from(["[]", "{a: 1}", "null", "-1", "true", "[[1]]"]))
def test_any_override_gives_a_config_or_a_user_error(key, text):
    try:
        config = typed(f"{key}={text}")
    except UserError:
        return
    assert Config.model_validate(config.model_dump(mode="json")) == config


def test_identity_ignores_how_a_run_is_computed_and_follows_what_it_computes():
    base = identity(typed("optim.lr=0.01"), "data")
    elsewhere = typed("optim.lr=0.01", "train.zero=2", "train.accumulation=2", "cluster.workers=4", "wandb.project=x")
    assert identity(elsewhere, "data") == base == identity(typed("optim.lr=1e-2", "train.seed=0"), "data")
    assert identity(typed("optim.lr=0.01", "train.seed=1"), "data") != base != identity(typed("optim.lr=0.01"), "new")


def test_a_default_never_changes():
    """A changed default would give old runs' identities to other settings. Add new keys here as they come."""
    pinned = {key: value for key, value in Config().flat().items() if key in PINNED_KEYS}
    assert pinned == PINNED_KEYS
    assert digest(identity(Config(), "data")) == digest({"data": "data"})


def test_names_in_a_folder_are_never_patterns(tmp_path):
    folder = Folder.at(tmp_path / "run [1] *")
    folder.write("a[0].json", "x")
    folder.write("a0.json", "y")
    folder.remove("a[0].json")
    assert folder.names() == ["a0.json"]
    assert folder.read("a0.json") == b"y"


def test_chained_urls_are_refused():
    with pytest.raises(UserError, match="chained"):
        Folder.at("filecache::s3://bucket/data")


PINNED_KEYS = {
    "task": "classify",
    "model.name": "densenet22",
    "model.attention": "none",
    "model.attention_at": None,
    "model.stem": "conv7",
    "model.blocks": [4, 6, 8, 4],
    "model.growth": 32,
    "model.transformer": False,
    "model.pretrained": False,
    "model.head": None,
    "model.weights": None,
    "model.freeze": 0,
    "model.init": None,
    "data.size": 224,
    "data.start_size": 1.0,
    "data.balance": "none",
    "data.fold": None,
    "augment.enabled": True,
    "augment.mirror": 0.0,
    "augment.flip": 0.0,
    "augment.turn": 0.0,
    "augment.rotate": 0.0,
    "augment.scale": 0.0,
    "augment.crop": 0.0,
    "augment.shift": 0.0,
    "augment.mosaic": 0.0,
    "augment.brightness": 0.0,
    "augment.saturation": 0.0,
    "augment.hue": 0.0,
    "augment.noise": 0.0,
    "train.epochs": 50,
    "train.batch": 32,
    "train.seed": 0,
    "train.precision": "auto",
    "train.clip": 0.0,
    "train.average": 0.0,
    "train.label_smoothing": 0.0,
    "optim.name": "adam",
    "optim.lr": 0.001,
    "optim.momentum": 0.9,
    "optim.weight_decay": 0.0,
    "optim.schedule": "constant",
    "optim.warmup": 0.0,
    "optim.decay": 0.9,
    "optim.step_epochs": None,
    "optim.step_decay": 0.1,
    "optim.floor": 0.01,
}


def test_every_key_is_documented():
    page = (Path(__file__).parents[2] / "docs/config.md").read_text()
    assert [key for key in KEYS if f"`{key}`" not in page] == []
