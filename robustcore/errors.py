"""Errors that are reported as a message without a traceback, and the formatting of such messages."""

import re
from collections.abc import Iterable
from difflib import get_close_matches

# C0 and C1 controls except newline, bidirectional overrides, and the surrogates of file names that are not UTF-8.
_CONTROL_CHARACTERS = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class UserError(Exception):
    """Invalid input or usage. The message names the cause and the fix."""


class TrainingError(Exception):
    """A training run that cannot produce a valid model."""


def make_unknown_name_error(what: str, name: str, known: Iterable[str]) -> UserError:
    """Return the error for a `name` that is not in `known`, with its nearest match."""
    choices = list(known)
    by_lower = {choice.lower(): choice for choice in choices}
    nearest = get_close_matches(name.lower(), by_lower, n=1, cutoff=0.5)
    hint = f" Did you mean '{by_lower[nearest[0]]}'?" if nearest else ""
    return UserError(f"Unknown {what} '{name}'.{hint} Choose from: {', '.join(choices)}.")


def format_list(items: list[str], limit: int | None = 10) -> str:
    """Return the first `limit` items, each on an indented line, for the end of a message."""
    shown = items[:limit]
    more = [f"and {len(items) - len(shown)} more"] if len(items) > len(shown) else []
    return "".join(f"\n  {item}" for item in shown + more)


def format_count(count: int, noun: str) -> str:
    """Return the count with its noun in the right number: `1 image`, `2,000 images`, `3 classes`."""
    return f"{count:,} {noun}" + ("" if count == 1 else "es" if noun.endswith(("s", "ch")) else "s")


def escape_control_characters(text: str) -> str:
    """Replace control characters other than newline by their Python escapes, so that a terminal shows them as text."""
    return _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text)
