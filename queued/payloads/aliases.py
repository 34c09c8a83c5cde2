"""Puts each field of a model or dataclass under the key that pydantic reads it from.

pydantic writes a field under its serialization alias and reads it from its validation alias. Where
the two differ, the value would be lost on its way.
"""

from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from queued.payloads.exact_numbers import ExactFloat

Schema = Mapping[str, Any]
Path = tuple[str | int, ...]

_WITH_FIELDS = ("model-fields", "dataclass-args", "typed-dict")
_NOT_SCHEMAS = ("metadata", "default", "serialization", "config")
_ABSENT = object()


class Keys(NamedTuple):
    """Says where pydantic writes one field, and where it looks for it, in order."""

    written: str
    read: list[Path]
    schema: Schema


def nodes(schema: Any) -> Iterator[Schema]:
    """Yield a core schema and all those within it, outermost first."""
    if isinstance(schema, dict):
        is_schema = isinstance(schema.get("type"), str)
        if is_schema:
            yield schema
        schema = [item for key, item in schema.items() if not (is_schema and key in _NOT_SCHEMAS)]
    if isinstance(schema, list | tuple):
        for item in schema:
            yield from nodes(item)


def _fields(node: Schema, config: Schema) -> dict[str, Keys]:
    given = node["fields"]
    by_name = config.get("populate_by_name") or config.get("validate_by_name")
    found = {}
    for name, field in (
        given.items() if isinstance(given, dict) else ((f["name"], f) for f in given)
    ):
        alias = field.get("validation_alias") if config.get("validate_by_alias", True) else None
        if not isinstance(alias, list):
            alias = [alias or name]
        read = [tuple(path) for path in (alias if isinstance(alias[0], list) else [alias])]
        read += [(name,)] if by_name else []
        found[name] = Keys(field.get("serialization_alias") or name, read, field["schema"])
    return found


class Aliases:
    """Knows the keys of all the fields in one core schema."""

    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        self._definitions = {node["ref"]: node for node in nodes(schema) if "ref" in node}
        self._by_node: dict[int, dict[str, Keys]] = {}
        self._by_class: dict[type, dict[str, Keys]] = {}
        self._has_renamed_dict = False
        for owner in nodes(schema):
            if owner["type"] in ("model", "dataclass", "typed-dict") and not owner.get(
                "root_model"
            ):
                self._learn(owner)
        self.differ = any(
            (keys.written,) not in keys.read
            for fields in self._by_node.values()
            for keys in fields.values()
        )
        self.need_adapting = self.differ or self._has_renamed_dict

    def _learn(self, owner: Schema) -> None:
        node = next((each for each in nodes(owner) if each["type"] in _WITH_FIELDS), None)
        if node is None:
            return
        fields = self._by_node[id(node)] = _fields(node, owner.get("config") or {})
        if node is owner:
            self._has_renamed_dict |= any((name,) not in fields[name].read for name in fields)
        else:
            self._by_class[owner["cls"]] = fields

    def rekeyed(self, value: Any, dumped: Any) -> Any:
        """Return `dumped`, which is `value` by field names, under the keys that are read."""
        if isinstance(value, ExactFloat) and dumped == value:
            return value
        if getattr(value, "__pydantic_root_model__", False):
            return self.rekeyed(value.root, dumped)
        known = (self._by_class[kind] for kind in type(value).__mro__ if kind in self._by_class)
        if isinstance(dumped, dict) and (fields := next(known, None)) is not None:
            result: dict[str, Any] = {}
            for name, item in dumped.items():
                path = fields[name].read[0] if name in fields else (name,)
                result = _with(result, path, self.rekeyed(getattr(value, name, None), item))
            return result
        if isinstance(dumped, dict) and isinstance(value, Mapping) and len(value) == len(dumped):
            items = map(self.rekeyed, value.values(), dumped.values())
            return dict(zip(dumped, items, strict=True))
        is_list = isinstance(dumped, list) and isinstance(
            value, list | tuple | set | frozenset | deque
        )
        if is_list and len(value) == len(dumped):
            return list(map(self.rekeyed, value, dumped))
        return dumped

    def adapted(self, data: Any) -> Any:
        """Return JSON data in which fields that are under their written keys can be read."""
        return self._adapted(data, self._schema)

    def _adapted(self, data: Any, node: Schema | None) -> Any:
        if node is None or not isinstance(data, dict | list):
            return data
        if "schema_ref" in node:
            return self._adapted(data, self._definitions.get(node["schema_ref"]))
        if id(node) in self._by_node:
            return self._adapted_fields(data, node) if isinstance(data, dict) else data
        if "choices" in node:
            return self._adapted(data, self._choice(data, node))
        if "values_schema" in node and isinstance(data, dict):
            return {key: self._adapted(item, node["values_schema"]) for key, item in data.items()}
        if (inner := node.get("items_schema")) and isinstance(data, list):
            schemas = inner if isinstance(inner, list) else [inner]
            last = len(schemas) - 1
            return [self._adapted(item, schemas[min(n, last)]) for n, item in enumerate(data)]
        inner = node.get("schema") or node.get("json_schema") or node.get("lax_schema")
        return self._adapted(data, inner)

    def _choice(self, data: Any, union: Schema) -> Schema | None:
        """Return the member of a union that the data is for, if that is certain."""
        choices = union["choices"]
        if isinstance(choices, dict):
            key = union["discriminator"]
            tag = _at(data, (key,)) if isinstance(key, str) else None
            return choices.get(tag) if isinstance(tag, str | int) else None
        nested = [
            next(nodes(choice))
            for choice in choices
            if any("fields" in node or "schema_ref" in node for node in nodes(choice))
        ]
        return nested[0] if len(nested) == 1 else None

    def _adapted_fields(self, data: dict[str, Any], node: Schema) -> dict[str, Any]:
        fields = self._by_node[id(node)]
        in_use = {path[0] for keys in fields.values() for path in keys.read}
        data = dict(data)
        for name, keys in fields.items():
            # A TypedDict is an ordinary dict when it is added, so it is written by name.
            written = (keys.written, name) if node["type"] == "typed-dict" else (keys.written,)
            if path := next((path for path in keys.read if _at(data, path) is not _ABSENT), None):
                data = _with(data, path, self._adapted(_at(data, path), keys.schema))
            elif key := next((key for key in written if key in data and key not in in_use), None):
                item = self._adapted(data.pop(key), keys.schema)
                data = _with(data, keys.read[0], item)
        return data


def _at(data: Any, path: Path) -> Any:
    for step in path:
        if type(data) not in (dict, list):
            return _ABSENT
        try:
            data = data[step]
        except (LookupError, TypeError):
            return _ABSENT
    return data


def _with(data: Any, path: Path, value: Any) -> Any:
    """Return a copy of the data with the value at that path, which is created if need be."""
    if not path:
        return value
    step = path[0]
    if isinstance(step, str):
        mapping = data if isinstance(data, dict) else {}
        return mapping | {step: _with(mapping.get(step), path[1:], value)}
    items = list(data) if isinstance(data, list) else []
    items += [None] * ((step + 1 if step >= 0 else -step) - len(items))
    items[step] = _with(items[step], path[1:], value)
    return items
