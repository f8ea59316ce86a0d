"""The config tree of a run.

A run's identity leaves out keys at their default, so the default of a key that affects results must never change:
recipes are where choices move.
"""

import re
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal

import yaml
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PositiveFloat, PositiveInt, ValidationError

from leafgrid.errors import UserError, unknown

Task = Literal["classify", "detect"]
Fraction = Annotated[float, Field(ge=0, le=1)]
NonNegative = Annotated[float, Field(ge=0)]


def _name(value: Any) -> Any:
    """YAML reads `None` and `off` as a word or as no value, by letter case; all of them mean the choice `none`."""
    if value is None or value is False:
        return "none"
    return value.strip().lower() if isinstance(value, str) else value


def _items(value: Any) -> Any:
    if isinstance(value, str):
        return [item.strip() for item in value.split(",")]
    return value


def _range(value: Any) -> Any:
    ends = re.fullmatch(r"(\d+) *(?:-|:|\.\.) *(\d+)", value) if isinstance(value, str) else None
    return ends.groups() if ends else value


Name = Annotated[str, BeforeValidator(_name)]
type Choice[T] = Annotated[T, BeforeValidator(_name)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)


class ModelConfig(Section):
    name: str = "densenet22"
    attention: Name = "none"
    attention_at: Annotated[tuple[Name, ...] | None, BeforeValidator(_items)] = None
    attention_args: dict[str, Any] = {}
    stem: Name = "conv7"
    blocks: Annotated[tuple[PositiveInt, ...], BeforeValidator(_items), Field(min_length=1)] = (4, 6, 8, 4)
    growth: PositiveInt = 32
    transformer: bool = False
    head: Choice[Literal["anchors", "anchor-free"]] | None = None
    pretrained: bool = False
    weights: str | None = None
    freeze: int = Field(0, ge=0)
    init: str | None = None


class DataConfig(Section):
    size: int = Field(224, ge=32, le=4096)
    start_size: float = Field(1, gt=0, le=1)
    balance: Choice[Literal["none", "sample", "weights"]] = "none"
    fold: Annotated[int, Field(ge=0)] | None = None
    cache_gb: NonNegative = 32
    on_device: bool | Choice[Literal["auto"]] = "auto"


class AugmentConfig(Section):
    enabled: bool = True
    mirror: Fraction = 0
    flip: Fraction = 0
    turn: Fraction = 0
    rotate: float = Field(0, ge=0, le=180)
    scale: float = Field(0, ge=0, lt=1)
    crop: float = Field(0, ge=0, lt=1)
    shift: Fraction = 0
    mosaic: Fraction = 0
    brightness: Fraction = 0
    saturation: Fraction = 0
    hue: float = Field(0, ge=0, le=0.5)
    noise: Fraction = 0


class TrainConfig(Section):
    epochs: int = Field(50, ge=1, le=100_000)
    batch: int = Field(32, ge=1, le=1_000_000)
    seed: int = Field(0, ge=0, lt=2**32)
    precision: Choice[Literal["auto", "fp32", "bf16", "fp16"]] = "auto"
    zero: int = Field(0, ge=0, le=3)
    accumulation: PositiveInt = 1
    clip: NonNegative = 0
    average: float = Field(0, ge=0, lt=1)
    label_smoothing: Fraction = 0
    checkpoint_minutes: PositiveFloat = 10
    compile: Choice[Literal["none", "auto", "always"]] = "none"
    cuda_graph: Choice[Literal["auto", "none", "emulate"]] = "auto"


class OptimConfig(Section):
    name: Name = "adam"
    lr: PositiveFloat = 1e-3
    momentum: float = Field(0.9, ge=0, lt=1)
    weight_decay: NonNegative = 0
    schedule: Name = "constant"
    warmup: NonNegative = 0
    decay: float = Field(0.9, gt=0, le=1)
    step_epochs: PositiveInt | None = None
    step_decay: float = Field(0.1, gt=0, le=1)
    floor: Fraction = 0.01


class ClusterConfig(Section):
    workers: Annotated[PositiveInt | tuple[PositiveInt, PositiveInt], BeforeValidator(_range)] = 1
    concurrent: PositiveInt | None = None
    patience_minutes: PositiveFloat = 15

    @property
    def least(self) -> int:
        return self.workers if isinstance(self.workers, int) else min(self.workers)

    @property
    def most(self) -> int:
        return self.workers if isinstance(self.workers, int) else max(self.workers)


class WandbConfig(Section):
    mode: Choice[Literal["auto", "offline", "disabled"]] = "auto"
    project: Annotated[str, Field(pattern=r"^[^/\\#?%:]{1,128}$")] | None = None
    entity: str | None = None


class Config(Section):
    task: Choice[Task] = "classify"
    plugin: str | None = None
    model: ModelConfig = ModelConfig()
    data: DataConfig = DataConfig()
    augment: AugmentConfig = AugmentConfig()
    train: TrainConfig = TrainConfig()
    optim: OptimConfig = OptimConfig()
    cluster: ClusterConfig = ClusterConfig()
    wandb: WandbConfig = WandbConfig()

    def flat(self, *, changed_only: bool = False) -> dict[str, Any]:
        """Dotted keys to JSON values."""
        return flatten(self.model_dump(mode="json", exclude_defaults=changed_only))

    def updated(self, changes: Mapping[str, Any]) -> "Config":
        """A copy with `changes`, whose keys are dotted or nested."""
        tree = self.model_dump()
        for key, value in flatten(changes).items():
            section, _, rest = canonical_key(key).partition(".")
            field, _, argument = rest.partition(".")
            if argument:
                tree[section][field][argument] = _number(value)
            elif field:
                tree[section][field] = value
            else:
                tree[section] = value
        try:
            return Config.model_validate(tree)
        except ValidationError as error:
            first = error.errors()[0]
            key = ".".join(str(part) for part in first["loc"][:2])
            raise UserError(f"{key}={first['input']!r} is not valid. {first['msg']}.") from None


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        if isinstance(value, Mapping):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


KEYS = (*Config().flat(), "model.attention_args")


def canonical_key(key: str) -> str:
    """The key as the tree spells it, whatever its letter case; an error if the tree has no such key."""
    spelled = key.strip().lower().replace("-", "_")
    if spelled in KEYS or spelled.startswith("model.attention_args."):
        return spelled
    if in_a_section := [known for known in KEYS if known.endswith(f".{spelled}")]:
        raise UserError(f"Unknown key {key!r}. Did you mean {' or '.join(map(repr, in_a_section))}?")
    raise unknown("key", key, KEYS)


def _number(value: Any) -> Any:
    """PyYAML reads `1e-4` as text, and attention's arguments have no declared type to mend that."""
    try:
        return float(value) if isinstance(value, str) else value
    except ValueError:
        return value


_NONE_IS_A_CHOICE = ("attention", "balance")  # A value left out by mistake would pass for it.


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """PyYAML keeps only the last of two equal keys, which would drop an axis of a sweep in silence."""
        seen = set()
        for key, value in node.value:
            if value.tag.endswith(":null") and not value.value and str(key.value).lower().endswith(_NONE_IS_A_CHOICE):
                raise yaml.MarkedYAMLError(problem=f"{key.value!r} has no value", problem_mark=key.start_mark)
            if str(key.value).lower() in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value!r} is given twice", problem_mark=key.start_mark)
            seen.add(str(key.value).lower())
        return super().construct_mapping(node, deep)

    def whole_number(self, node: yaml.ScalarNode) -> int | str:
        """PyYAML reads `010` as eight, and the range `2:4` as 124."""
        text = str(node.value)
        return text if ":" in text else int(text) if text.isdigit() else self.construct_yaml_int(node)


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.whole_number)


def parse_yaml(text: str | bytes) -> Any:
    return yaml.load(text, _Loader)


def parse_overrides(overrides: Iterable[str]) -> dict[str, Any]:
    """`KEY=VALUE` words as a dict; each value is YAML."""
    parsed = {}
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals or not text.strip():
            raise UserError(f"Expected KEY=VALUE, such as train.epochs=10, but got {override!r}.")
        try:
            parsed[key] = parse_yaml(text)
        except yaml.YAMLError:
            raise UserError(f"The value of {key} is not valid YAML: {text!r}.") from None
    return parsed
