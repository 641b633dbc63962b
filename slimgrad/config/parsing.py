"""Reading a spec: ``method[:key=value,...]``, or the same as a dict with a ``method`` key."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import Field, fields
from typing import Any

from slimgrad.config.nesting import check_nesting
from slimgrad.config.settings import Spec, fold
from slimgrad.errors import ConfigError, suggest

SpecLike = str | Mapping[str, Any] | Spec

FLAT = " Give each key a number, a word or a list of patterns."
_LONGEST = 10_000  # Characters.
_EXAMPLE = "such as 'topk:density=0.01'"


def parse(
    text_or_dict: SpecLike, methods: Mapping[str, type[Spec]], extra: Sequence[Field[Any]]
) -> tuple[Spec, dict[str, Any]]:
    """Return the spec of one of the `methods`, and apart from it the `extra` keys that it gives."""
    if isinstance(text_or_dict, Spec):
        return text_or_dict, {}
    _check_length(text_or_dict)
    if isinstance(text_or_dict, str):
        name, items = _split_text(text_or_dict)
    elif isinstance(text_or_dict, Mapping):
        name, items = _split_dict(text_or_dict, methods)
    else:
        raise ConfigError(f"a spec is a string {_EXAMPLE}, or a dict; got {text_or_dict!r}")

    method = _find(name, methods, "unknown method")
    spec_type = methods[method]
    chosen = parse_keys(method, items, (*fields(spec_type), *extra))
    options = {key.name: chosen.pop(key.name) for key in extra if key.name in chosen}
    return spec_type(**chosen), options


def parse_keys(
    owner: str, items: Iterable[tuple[str, Any]], keys: Sequence[Field[Any]]
) -> dict[str, Any]:
    """Validate keys and values as they were written."""
    kinds, chosen = {key.name: key.metadata["kind"] for key in keys}, {}
    for written, raw in items:
        key = _find(written, kinds, f"{owner}: unknown key")
        if key in chosen:
            raise ConfigError(f"{owner}: '{key}' is given twice; keep one")
        try:
            chosen[key] = kinds[key].parse(raw)
        except ValueError as error:
            raise ConfigError(f"{owner}: {key}={raw!r} is not allowed: {error}") from None
    return chosen


def split_keys(text: str, example: str) -> list[tuple[str, Any]]:
    """Split ``key=value,...``, in which a list of patterns has commas of its own."""
    items: list[tuple[str, Any]] = []
    for item in filter(str.strip, text.split(",")):
        key, equals, value = item.partition("=")
        if equals:
            items.append((key, value.strip()))
        elif items and fold(items[-1][0]) in ("exclude", "include"):
            items[-1] = (items[-1][0], f"{items[-1][1]},{item}")
        else:
            raise ConfigError(f"'{item.strip()}' in '{text}' must be key=value, {example}")
    return items


def _check_length(given: object) -> None:
    check_nesting(given, "the spec", FLAT)
    try:
        fits = len(given if isinstance(given, str) else repr(given)) <= _LONGEST
    except ValueError:  # A number too long to print.
        fits = False
    if not fits:
        raise ConfigError(
            f"a spec may have at most {_LONGEST:,} characters. Name parameters by patterns, such "
            "as exclude=norm*"
        )


def _find(written: str, names: Iterable[str], complaint: str) -> str:
    for name in names:
        if fold(name) == fold(written):
            return name
    raise ConfigError(f"{complaint} '{written.strip()}'; {suggest(fold(written), names)}")


def _split_text(text: str) -> tuple[str, list[tuple[str, Any]]]:
    name, _, rest = text.partition(":")
    if "=" in name or "," in name:
        raise ConfigError(f"'{text}' must start with a method and a colon, {_EXAMPLE}")
    return name, split_keys(rest, _EXAMPLE)


def _split_dict(
    settings: Mapping[str, Any], methods: Iterable[str]
) -> tuple[str, list[tuple[str, Any]]]:
    names = [value for key, value in settings.items() if fold(str(key)) == "method"]
    if len(names) != 1 or not isinstance(names[0], str):
        raise ConfigError(
            f"a spec as a dict needs one 'method' key, naming one of {', '.join(methods)}; "
            f"got {dict(settings)!r}"
        )
    return names[0], [
        (str(key), raw) for key, raw in settings.items() if fold(str(key)) != "method"
    ]
