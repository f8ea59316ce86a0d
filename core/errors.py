"""The errors that reach users without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches


class UserError(Exception):
    """A user's mistake. The message names the file, line or key, and the mend. The CLI exits with status 2."""


class RunError(Exception):
    """A run failed for a cause that the message gives in full. The CLI exits with status 1."""


class Interrupted(Exception):
    """The work stopped on request, and the same command continues it. The CLI exits with status 75."""


def unknown(kind: str, name: object, choices: Iterable[str]) -> UserError:
    """The error for a name that is not among `choices`: it lists them when they are few, and suggests the nearest."""
    choices = list(choices)
    message = f"Unknown {kind} {name!r}."
    if nearest := get_close_matches(str(name).lower(), choices, n=1):
        message += f" Did you mean {nearest[0]!r}?"
    if len(choices) <= 16:
        message += f" The choices are: {', '.join(choices)}."
    return UserError(message)
