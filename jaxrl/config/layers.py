"""Laying settings on top of each other, and checking the result."""

import os
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError

from jaxrl.config.presets import PARTS, PRESETS
from jaxrl.config.schema import Algorithm, Named
from jaxrl.errors import JaxrlError, suggest

S = TypeVar("S", bound=BaseModel)


def validate(schema: type[S], settings: Mapping[str, Any], overrides: Mapping[str, Any]) -> S:
    """Overrides have dotted keys or nested dicts, and replace only what they name."""
    merged = merge(merge({}, settings, schema), overrides, schema)
    try:
        return schema.model_validate(merged)
    except ValidationError as error:
        # A mistyped key also leaves the right one missing, and is the more useful of the two.
        first = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
        raise JaxrlError(_explain(schema, first)) from None


def settings_of(schema: type[BaseModel], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each setting's dotted key and pydantic field."""
    for name, field in schema.model_fields.items():
        if isinstance(field.default, BaseModel):
            yield from settings_of(type(field.default), f"{prefix}{name}.")
        else:
            yield prefix + name, field


def merge(base: Any, changes: Mapping[Any, Any], schema: type[BaseModel] | None) -> dict[str, Any]:
    if isinstance(base, list) and len(base) == 1:
        base = base[0]
    if not isinstance(base, Mapping):
        base = {"name": base} if base is not None and schema and issubclass(schema, Named) else {}
    merged = dict(base)
    if schema is Algorithm and "name" in base and "name" in changes and base["name"] != changes["name"]:
        presets = (PRESETS.get(str(layer["name"]), {}).get("algorithm", ()) for layer in (base, changes))
        replaced = {*PARTS, *(key for parts in presets for key in parts)}
        merged = {key: value for key, value in base.items() if key not in replaced}
    for dotted, value in sorted(changes.items(), key=lambda change: "." in str(change[0])):
        key, _, rest = str(dotted).partition(".") if schema else (dotted, "", "")
        section, old = _section(schema, key), merged.get(key)
        if rest and isinstance(old, list) and len(old) > 1:
            raise JaxrlError(f"{dotted}: {key} is a list, so give all of it, as in {key}=[first, second].")
        value = {rest: value} if rest else value
        if section and _is_plugin(section) and not rest:
            # Naming another plug-in starts afresh, as the old one's options would not fit it.
            if _name(value) not in (None, _name(old)):
                old = None
            elif isinstance(value, str):
                value = {"name": value}
        if isinstance(value, Mapping):
            value = merge(old, value, section)
        elif section and not _is_plugin(section) and (value is None or issubclass(section, Named)):
            value = merge(old, {"name": value} if value else {}, section)
        merged[key] = os.fspath(value) if isinstance(value, os.PathLike) else value
    return merged


def flatten(value: Any, key: str = "") -> dict[str, Any]:
    """Plain settings by dotted key."""
    if isinstance(value, list) and value and isinstance(value[0], dict):
        value = dict(enumerate(value))
    if not isinstance(value, dict):
        return {key: value}
    flat: dict[str, Any] = {}
    for name, item in value.items():
        flat |= flatten(item, f"{key}.{name}".lstrip("."))
    return flat


def _name(plugin: Any) -> Any:
    return plugin.get("name") if isinstance(plugin, Mapping) else plugin


def _section(schema: type[BaseModel] | None, key: Any) -> type[BaseModel] | None:
    """The kind of section that `key` holds, alone or in a list."""
    if isinstance(key, int):
        return schema
    annotation = schema.model_fields[key].annotation if schema and key in schema.model_fields else None
    kinds = [kind for kind in (annotation, *get_args(annotation)) if isinstance(kind, type)]
    return next((kind for kind in kinds if issubclass(kind, BaseModel)), None)


def _is_plugin(section: type[BaseModel]) -> bool:
    return section.model_config.get("extra") == "allow"


def _explain(schema: type[BaseModel], problem: Any) -> str:
    key = ".".join(str(part) for part in problem["loc"] if part not in ("str", "callable"))
    if problem["type"] == "missing":
        return f"The recipe needs `{key}`."
    if problem["type"] != "extra_forbidden":
        return f"{key}={problem['input']!r}: {problem['msg'].removeprefix('Value error, ')}."
    *parents, unknown = problem["loc"]
    if elsewhere := [name for name, _ in settings_of(schema) if name.endswith(f".{unknown}")]:
        return f"Unknown setting {key!r}. Did you mean {' or '.join(map(repr, elsewhere))}?"
    section: Any = schema
    for part in parents:
        section = _section(section, part)
    prefix = key.removesuffix(str(unknown))
    hint = suggest(str(unknown), section.model_fields).replace("mean '", f"mean '{prefix}")
    return f"Unknown setting {key!r}. {hint}"
