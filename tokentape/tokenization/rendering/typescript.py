"""A function's JSON schema in the TypeScript-like notation that Harmony shows the model."""

import json
from collections.abc import Iterator
from typing import Any

from tokentape.model.jsonio import JsonObject, as_object

_SIMPLE = {"number": "number", "integer": "number", "boolean": "boolean"}


def function_type(function: JsonObject) -> str:
    description = function.get("description") or ""
    lines = description.removesuffix("\n").split("\n") if description else []
    comments = "".join("// {}\n".format(line.removesuffix("\r")) for line in lines)
    parameters = function.get("parameters")
    argument = "" if parameters is None else f"_: {_type(parameters, '')}"
    return f"{comments}type {function['name']} = ({argument}) => any;"


def _type(value: Any, indent: str) -> str:
    schema = as_object(value)
    kind = schema.get("type")
    if isinstance(schema.get("oneOf"), list):
        variants = map(as_object, schema["oneOf"])
        return "".join(f"\n{indent} | {_variant(v, indent, _description(v))}" for v in variants)
    if isinstance(kind, list):
        names = ["number" if name == "integer" else name for name in kind if isinstance(name, str)]
        return " | ".join(names) or "any"
    if kind == "object":
        return "".join(_object(schema, indent))
    if kind == "array":
        return f"{_type(schema['items'], indent)}[]" if "items" in schema else "Array<any>"
    if kind == "string":
        choices = [f'"{choice}"' for choice in _list(schema, "enum") if isinstance(choice, str)]
        return " | ".join(choices) or "string"
    return _SIMPLE.get(str(kind), "any")


def _object(schema: JsonObject, indent: str) -> Iterator[str]:
    if (description := _description(schema)) is not None:
        yield f"{indent}// {description}\n"
    yield "{\n"
    for key, value in as_object(schema.get("properties")).items():
        name = key if key in _list(schema, "required") else f"{key}?"
        for line in _property(name, as_object(value), indent):
            yield f"{indent}{line}\n"
    yield f"{indent}}}"


def _property(name: str, schema: JsonObject, indent: str) -> Iterator[str]:
    description = _description(schema)
    if isinstance(schema.get("title"), str):
        yield from (f"// {schema['title']}", "//")
    if description is not None and "oneOf" not in schema:
        yield f"// {description}"
    if examples := _list(schema, "examples"):
        yield "// Examples:"
        yield from (f'// - "{example}"' for example in examples if isinstance(example, str))
    if not isinstance(schema.get("oneOf"), list):
        default = f" // {_default(schema)}" if "default" in schema else ""
        yield f"{name}: {_nullable(schema, indent + '    ')},{default}"
        return
    variants = [as_object(variant) for variant in schema["oneOf"]]
    is_above = description is not None and description not in map(_description, variants[:1])
    if is_above:
        yield f"// {description}"
    if "default" in schema:
        yield f"// {_default(schema)}"
    yield f"{name}:"
    for at, variant in enumerate(variants):
        is_said = (is_above and at == 0) or _description(variant) == description
        yield f" | {_variant(variant, indent, None if is_said else _description(variant))}"
    yield ","


def _variant(schema: JsonObject, indent: str, description: str | None) -> str:
    notes = [] if description is None else [description]
    notes += [_default(schema)] if "default" in schema else []
    return _nullable(schema, indent + "   ") + (f" // {' '.join(notes)}" if notes else "")


def _nullable(schema: JsonObject, indent: str) -> str:
    written = _type(schema, indent)
    is_missing = schema.get("nullable") is True and "null" not in written
    return f"{written} | null" if is_missing else written


def _default(schema: JsonObject) -> str:
    value = schema["default"]
    if isinstance(value, str):
        return f"default: {value}" if _list(schema, "enum") else f'default: "{value}"'
    return f"default: {json.dumps(value, ensure_ascii=False, separators=(',', ':'))}"


def _description(schema: JsonObject) -> str | None:
    description = schema.get("description")
    return description if isinstance(description, str) else None


def _list(schema: JsonObject, key: str) -> list[Any]:
    value = schema.get(key)
    return value if isinstance(value, list) else []
