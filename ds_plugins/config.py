"""Finding and reading our entries in a DeepSpeed configuration."""

import base64
import difflib
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import hjson
from deepspeed.runtime.config_utils import dict_raise_error_on_duplicate_keys

from slimgrad.config.nesting import DEEPEST, check_nesting
from slimgrad.config.settings import Choice, Flag, Share, Spec, fold, setting
from slimgrad.dropit import options as dropit
from slimgrad.errors import ConfigError
from slimgrad.methods.registry import parse_with

ENTRY, DROPIT = "compressed_communication", "dropit"
_FLATTEN = " Keep such data out of it."


@dataclass(frozen=True)
class Options:
    """The keys that only DeepSpeed has. They stand beside the spec's own."""

    residual: str = setting("fp32", Choice("fp32", "bf16"))
    hold_gradients: bool = setting(True, Flag())
    weights: str = setting("dense", Choice("dense", "sign", "topk"))
    weight_density: float = setting(None, Share())


def load(config: object) -> Mapping[str, Any]:
    """Read a dict, a path or base64 text as DeepSpeed does. The rest is for DeepSpeed to refuse."""
    if isinstance(config, Mapping):
        check_nesting(config, "DeepSpeed's configuration", _FLATTEN)
        return config
    if isinstance(config, str | os.PathLike) and os.path.isfile(config):
        try:
            loaded = _decode(Path(config).read_text("utf-8-sig"), str(config))
        except ConfigError:
            raise
        except ValueError as error:
            raise ConfigError(f"{config} is not valid JSON in UTF-8: {error}") from None
        except OSError as error:
            raise ConfigError(f"cannot read {config}: {error.strerror}") from None
        if not isinstance(loaded, Mapping):
            raise ConfigError(f'{config} must hold one JSON object, such as {{"{ENTRY}": "topk"}}')
        return loaded
    try:
        text = base64.urlsafe_b64decode(str(config)).decode()
        return dict(_decode(text, "the configuration in base64", dict))
    except ConfigError:
        raise
    except (TypeError, ValueError):
        return {}


def _decode(
    text: str, name: str, to_dict: Callable[..., Any] = dict_raise_error_on_duplicate_keys
) -> Any:
    """hjson has no error of its own for these three faults."""
    try:
        loaded = hjson.loads(text, object_pairs_hook=to_dict)
    except RecursionError:
        raise ConfigError(f"{name} is nested more than {DEEPEST} levels deep.{_FLATTEN}") from None
    except OverflowError:
        raise ConfigError(f"{name} has a number beyond 1e308. Write a smaller one.") from None
    except IndexError:
        raise ConfigError(f"{name} ends inside a comment or a string. Close it.") from None
    check_nesting(loaded, name, _FLATTEN)
    return loaded


def read_entry(config: Mapping[str, Any]) -> tuple[Spec, Options] | None:
    """Return our settings, or None if there are none. DeepSpeed ignores keys that it lacks."""
    _refuse_strays(config)
    if config.get(ENTRY) is None:
        return None
    try:
        spec, given = parse_with(_without_autos(config[ENTRY], "method"), fields(Options))
    except ConfigError as error:
        raise ConfigError(f'"{ENTRY}": {error}') from None
    if given.get("weights") == "topk":
        given.setdefault("weight_density", 0.02)
    elif "weight_density" in given:
        raise ConfigError(f'"{ENTRY}": weight_density has no effect without weights=topk')
    return spec, Options(**given)


def read_dropit(config: Mapping[str, Any]) -> dropit.Options | None:
    given = config.get(DROPIT)
    return (
        None
        if given is None or given is False
        else dropit.parse_options(_without_autos(given, "drop"))
    )


def _without_autos(entry: Any, meant: str) -> Any:
    """Trainer's users write "auto" for a value that they leave to the library."""
    if not isinstance(entry, Mapping):
        return entry
    return {key: raw for key, raw in entry.items() if raw != "auto" or fold(str(key)) == meant}


def _refuse_strays(section: Mapping[str, Any], parent: str | None = None) -> None:
    entries = {fold(entry): entry for entry in (ENTRY, DROPIT)}
    for key, value in section.items():
        near = difflib.get_close_matches(fold(str(key)), entries, cutoff=0.82)
        if near and key != "dropout":  # Scripts keep settings of their own in this file.
            if parent is not None:
                raise ConfigError(f'"{key}" is inside "{parent}". Move it to the top level.')
            if key != entries[near[0]]:
                raise ConfigError(f'unknown entry "{key}"; did you mean "{entries[near[0]]}"?')
        elif isinstance(value, Mapping):
            _refuse_strays(value, key)
