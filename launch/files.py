"""Recipes and sweep files: built-in names, or the user's YAML."""

import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml

from leafgrid.config import Config, canonical_key, flatten, parse_overrides, parse_yaml
from leafgrid.errors import UserError, unknown

Location = str | os.PathLike[str]
Overrides = Mapping[str, Any] | Iterable[str]
MAX_BYTES = 2**20
_MAX_DEPTH = 8


def built_in(kind: str) -> dict[str, Path]:
    return {path.stem: path for path in sorted((Path(__file__).parent / f"{kind}s").glob("*.yaml"))}


def find(kind: str, name: Location, beside: Path = Path()) -> Path:
    if (path := beside / Path(name).expanduser()).is_file():
        return path
    if str(name).lower() in built_in(kind):
        return built_in(kind)[str(name).lower()]
    raise UserError(f"{unknown(kind, str(name), built_in(kind))} Or give the path of a YAML file.")


def read_yaml(path: Path) -> dict[str, Any]:
    """The file's top-level mapping, with its keys in lower case."""
    if path.stat().st_size > MAX_BYTES:
        raise UserError(f"{path} is larger than {MAX_BYTES // 2**20} MB, too large for a recipe or a sweep.")
    try:
        content = parse_yaml(path.read_bytes())
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{path}{line}: {error.problem}.") from None
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not YAML in UTF-8: {str(error).splitlines()[0]}.") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} must hold lines of the form `key: value`.")
    return lowered(content)


def lowered(mapping: Mapping[Any, Any]) -> dict[str, Any]:
    return {str(key).strip().lower(): value for key, value in mapping.items()}


@contextlib.contextmanager
def blamed_on(place: object) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"{place}: {error}") from None


def load_recipe(name: Location, beside: Path = Path(), depth: int = 0) -> Config:
    """A recipe holds config keys, nested or dotted, and may name another as its base under `recipe`."""
    path = find("recipe", name, beside)
    content = read_yaml(path)
    if depth > _MAX_DEPTH:
        raise UserError(f"{path} is based on itself.")
    if "parameters" in content or "variants" in content:
        raise UserError(f"{path} is a sweep, not a recipe. Run it with `leafgrid sweep`.")
    base = load_recipe(str(content.pop("recipe")), path.parent, depth + 1) if "recipe" in content else Config()
    if content.get("plugin"):
        content["plugin"] = str(path.parent / Path(str(content["plugin"])).expanduser())
    with blamed_on(path):
        return base.updated(content)


def read_overrides(overrides: Overrides) -> dict[str, Any]:
    """From a mapping, or from `KEY=VALUE` words."""
    given = overrides if isinstance(overrides, Mapping) else parse_overrides(overrides)
    return {canonical_key(key): value for key, value in flatten(given).items()}
