"""The JSON Schema of our entries. ``python -m ds_plugins.schema`` rewrites schema.json."""

import json
from dataclasses import Field, fields
from pathlib import Path
from typing import Any

from ds_plugins.config import DROPIT, ENTRY, Options
from slimgrad.dropit import options as dropit
from slimgrad.methods.registry import METHODS

PATH = Path(__file__).with_suffix(".json")


def generate() -> dict[str, Any]:
    forms: list[dict[str, Any]] = [
        {"type": "null"},
        {"type": "string", "pattern": f"^({'|'.join(METHODS)})(:.*)?$"},
    ]
    for name, method in METHODS.items():
        form = _object(*fields(method.spec_type), *fields(Options))
        form["properties"]["method"] = {"const": name}
        forms.append(form | {"required": ["method"]})
    short = {"type": ["null", "boolean", "number", "string"], "minimum": 0, "exclusiveMaximum": 1}
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "slimgrad's entries in a DeepSpeed configuration",
        "type": "object",
        "properties": {
            ENTRY: {"oneOf": forms},
            DROPIT: {"oneOf": [short, _object(*fields(dropit.Options))]},
        },
    }


def _object(*keys: Field[Any]) -> dict[str, Any]:
    properties = {}
    for key in keys:
        default = {} if key.default in (None, ()) else {"default": key.default}
        properties[key.name] = {"anyOf": [key.metadata["kind"].schema, {"const": "auto"}]} | default
    return {"type": "object", "properties": properties, "additionalProperties": False}


if __name__ == "__main__":
    PATH.write_text(json.dumps(generate(), indent=1) + "\n")
