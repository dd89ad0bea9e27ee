"""The JSON Schema of `report --json`, derived from the classes that the report is made of."""

from __future__ import annotations

import dataclasses
import enum
import json
import types
import typing
from typing import Any

from unstall.report.json import SCHEMA
from unstall.results.report import Report

_SCALARS = {bool: "boolean", int: "integer", float: "number", str: "string", type(None): "null"}
_Schema = dict[str, Any]


def report_schema() -> str:
    classes: dict[type, tuple[str, _Schema]] = {}
    report = _object(Report, classes)
    schema = {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "unstall report",
        "description": (
            "The output of `unstall report --json`. Names end in their unit: _s, _ms, _bytes, _per_s; a _share is "
            "from 0 to 1. What is unknown is null. Later releases may add keys."
        ),
        "type": "object",
        "properties": {"schema": {"const": SCHEMA}, **report["properties"]},
        "required": ["schema", *report["required"]],
        "$defs": dict(sorted(classes.values())),
    }
    return json.dumps(schema, indent=2)


def _object(kind: type, classes: dict[type, tuple[str, _Schema]]) -> _Schema:
    hints, names = typing.get_type_hints(kind), [field.name for field in dataclasses.fields(kind)]
    has_own_doc = kind.__doc__ and not kind.__doc__.startswith(f"{kind.__name__}(")  # else it is made up
    description = {"description": " ".join((kind.__doc__ or "").split())} if has_own_doc else {}
    properties = {name: _schema(hints[name], classes) for name in names}
    return {**description, "type": "object", "properties": properties, "required": names}


def _schema(hint: Any, classes: dict[type, tuple[str, _Schema]]) -> _Schema:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if hint in _SCALARS:
        return {"type": _SCALARS[hint]}
    if origin in (types.UnionType, typing.Union):
        if all(option in _SCALARS for option in arguments):
            return {"type": [_SCALARS[option] for option in arguments]}
        return {"anyOf": [_schema(option, classes) for option in arguments]}
    if origin is dict:
        return {"type": "object", "additionalProperties": _schema(arguments[1], classes)}
    if origin is list or (origin is tuple and arguments[-1] is ...):
        return {"type": "array", "items": _schema(arguments[0], classes)}
    if origin is tuple:
        return {"type": "array", "prefixItems": [_schema(each, classes) for each in arguments], "items": False}
    if origin is typing.Literal:
        return {"enum": list(arguments)}
    if isinstance(hint, enum.EnumMeta):
        return {"type": "string"}
    if not (isinstance(hint, type) and dataclasses.is_dataclass(hint)):
        raise TypeError(f"{hint} has no JSON Schema")
    if hint not in classes:
        is_taken = any(name == hint.__name__ for name, _ in classes.values())
        name = f"{hint.__module__.rpartition('.')[2]}.{hint.__name__}" if is_taken else hint.__name__
        classes[hint] = name, {}  # first, in case it holds its own kind
        classes[hint][1].update(_object(hint, classes))
    return {"$ref": f"#/$defs/{classes[hint][0]}"}
