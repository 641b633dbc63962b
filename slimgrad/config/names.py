"""Choosing parameters and modules by name."""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from slimgrad.errors import ConfigError


def matches(patterns: Iterable[str], name: str) -> bool:
    """Say whether a glob pattern matches whole dot-separated components of the name."""
    return any(fnmatchcase(f".{name}.", f"*.{pattern}.*") for pattern in patterns)


def matching(
    patterns: Iterable[str], names: Sequence[str], key: str = "exclude", kind: str = "parameter"
) -> set[str]:
    """Return the names that match. A pattern that matches none is an error."""
    found: set[str] = set()
    for pattern in patterns:
        own = [name for name in names if matches([pattern], name)]
        if not own:
            raise ConfigError(
                f"{key}: '{pattern}' matches no {kind}. Names look like "
                f"{', '.join(map(repr, names[:3]))}; a pattern matches whole dot-separated parts "
                "of a name, so write 'norm*' for 'norm1'"
            )
        found.update(own)
    return found
