"""The `parameters` of a W&B sweep file: each becomes a list of values, or a distribution to draw from."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from leafgrid.config import canonical_key
from leafgrid.errors import UserError, unknown
from leafgrid.launch.files import lowered

# What the keys are commonly called in sweep files written for other programs.
ALIASES = {
    "lr": "optim.lr",
    "learning_rate": "optim.lr",
    "optimizer": "optim.name",
    "momentum": "optim.momentum",
    "weight_decay": "optim.weight_decay",
    "schedule": "optim.schedule",
    "scheduler": "optim.schedule",
    "batch_size": "train.batch",
    "epochs": "train.epochs",
    "seed": "train.seed",
    "attention": "model.attention",
}
_MOST_STEPS = 10_000
_EDGE = 1e-6


class _Spec(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)
    distribution: str | None = None
    value: Any = None
    values: list[Any] | None = Field(None, min_length=1)
    probabilities: list[float] | None = None
    min: int | float | None = None
    max: int | float | None = None
    mu: float = 0
    sigma: float = Field(1, gt=0)
    q: int | float = Field(1, gt=0)


def _between(low: float, high: float, share: float) -> float:
    return low + (high - low) * share


def _logarithmic(low: float, high: float, share: float) -> float:
    return math.exp(_between(math.log(low), math.log(high), share))


# Each is an inverse distribution function of (min, max, share), or for the normal ones of (mu, sigma, share).
# With the prefix `q_`, W&B rounds the draw to a multiple of `q`.
DISTRIBUTIONS: dict[str, Callable[[float, float, float], float]] = {
    "uniform": _between,
    "int_uniform": lambda low, high, share: min(int(high), math.floor(_between(low, high + 1, share))),
    "log_uniform": lambda low, high, share: math.exp(_between(low, high, share)),
    "log_uniform_values": _logarithmic,
    "inv_log_uniform": lambda low, high, share: math.exp(-_between(low, high, share)),
    "inv_log_uniform_values": _logarithmic,
    "normal": lambda mu, sigma, share: NormalDist(mu, sigma).inv_cdf(share),
    "log_normal": lambda mu, sigma, share: math.exp(NormalDist(mu, sigma).inv_cdf(share)),
}


@dataclass(frozen=True)
class Parameter:
    """`at` maps a share from 0 to 1 to a value. `values` lists them all, where a grid could."""

    at: Callable[[float], Any]
    values: list[Any] | None
    categorical: bool

    def extremes(self) -> list[Any]:
        return self.values if self.categorical and self.values else [self.at(0.001), self.at(0.999)]


def choice(values: list[Any], probabilities: list[float] | None = None) -> Parameter:
    weights = probabilities or [1.0] * len(values)

    def at(share: float) -> Any:
        left = share * sum(weights)
        return next(
            (value for value, weight in zip(values, weights, strict=True) if (left := left - weight) < 0), values[-1]
        )

    return Parameter(at, values, True)


def read_space(parameters: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Parameter]]:
    for name, given in parameters.items():
        key = prefix + name
        fields = (
            lowered(given) if isinstance(given, dict) else {"values" if isinstance(given, list) else "value": given}
        )
        if isinstance(fields.get("parameters"), dict) and len(fields) == 1:
            yield from read_space(lowered(fields["parameters"]), f"{key}.")
            continue
        key = canonical_key(ALIASES.get(key, key))
        try:
            yield key, _parameter(_Spec.model_validate(fields))
        except ValidationError as error:
            first = error.errors()[0]
            cause = "is not supported" if first["type"] == "extra_forbidden" else f"is not valid. {first['msg']}"
            raise UserError(f"{key}: `{first['loc'][0]}` {cause}.") from None
        except UserError as error:
            raise UserError(f"{key}: {error}") from None


def _parameter(spec: _Spec) -> Parameter:
    if "value" in spec.model_fields_set:
        return choice([spec.value])
    if spec.values:
        weights = spec.probabilities
        if weights is not None and (len(weights) != len(spec.values) or min(weights) < 0 or not sum(weights)):
            raise UserError("`probabilities` needs one share for each of `values`.")
        return choice(spec.values, weights)
    whole = isinstance(spec.min, int) and isinstance(spec.max, int)
    name = (spec.distribution or ("int_uniform" if whole else "uniform")).lower()
    if (plain := name.removeprefix("q_")) not in DISTRIBUTIONS:
        raise unknown("distribution", name, DISTRIBUTIONS)
    if plain.endswith("normal"):
        first, second = spec.mu, spec.sigma
    elif spec.min is None or spec.max is None or spec.min > spec.max:
        raise UserError("give `values: [A, B]`, `value: A`, or a `min` and a larger `max`.")
    elif plain.endswith("_values") and spec.min <= 0:
        raise UserError(f"{name} needs a `min` above zero.")
    else:
        first, second = spec.min, spec.max

    def at(share: float) -> float:
        try:
            value = DISTRIBUTIONS[plain](first, second, min(max(share, _EDGE), 1 - _EDGE))
        except OverflowError:
            raise UserError(f"{name} takes natural logarithms as bounds. Did you mean {name}_values?") from None
        return _tidy(round(value / spec.q) * spec.q if name != plain else value)

    step = {"int_uniform": 1, "q_uniform": spec.q}.get(name)
    if step is None or (second - first) / step > _MOST_STEPS:
        return Parameter(at, None, False)
    return Parameter(at, [_tidy(n * step) for n in range(round(first / step), round(second / step) + 1)], False)


def _tidy(value: float) -> float:
    """Six digits are all that a search can tell apart, and they keep names and tables readable."""
    return value if isinstance(value, int) else float(f"{value:.6g}")
