"""The errors that slimgrad raises."""

import difflib
from collections.abc import Iterable


class ConfigError(ValueError):
    """A spec, a setting or a saved state that cannot be used. Nothing was changed."""


class MessageError(RuntimeError):
    """Bytes that no encoder could have produced."""


def suggest(word: str, names: Iterable[str]) -> str:
    """Finish an error about an unknown word with the nearest name, or else with all of them."""
    names = list(names)
    nearest = difflib.get_close_matches(word, names, n=1)
    return f"did you mean '{nearest[0]}'?" if nearest else f"choose from {', '.join(names)}"
