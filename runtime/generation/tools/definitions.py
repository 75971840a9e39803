"""The tools that a request offers."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ...errors import InputError

Schema = Mapping[str, Any]
MAX_TOOLS = 128
NAME = re.compile(r"[A-Za-z0-9_.:/-]{1,128}")
COMPOSING_KEYWORDS = {"$ref", "allOf", "anyOf", "oneOf", "patternProperties"}
"""With one of these, `properties` may not be all that an object holds."""


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    parameters: Schema
    strict: bool

    def for_template(self) -> dict[str, Any]:
        function = {"name": self.name, "description": self.description}
        return {"type": "function", "function": function | {"parameters": self.parameters}}

    def arguments_schema(self) -> Schema:
        """`parameters`, less the freedom to invent arguments that it does not list."""
        listed = self.parameters.get("properties")
        schema = {**self.parameters, "type": "object"}
        if listed is None or COMPOSING_KEYWORDS & schema.keys():
            return schema
        required = self.parameters.get("required", ())
        unlisted: Schema = {key: {} for key in required if key not in listed}
        return {"additionalProperties": False, **schema, "properties": {**listed, **unlisted}}


def read_tools(given: Sequence[Mapping[str, Any]]) -> dict[str, Tool]:
    """By name. Each is in OpenAI's shape, with or without the `function` around it."""
    if not isinstance(given, list | tuple):
        raise InputError("tools must be a list")
    if len(given) > MAX_TOOLS:
        raise InputError(f"there are {len(given):,} tools, and the limit is {MAX_TOOLS}")
    tools: dict[str, Tool] = {}
    for index, entry in enumerate(given):
        tool = _read_tool(entry, f"tools[{index}]")
        if tools.setdefault(tool.name, tool) is not tool:
            raise InputError(f"two tools are named {tool.name}")
    return tools


def _read_tool(entry: Any, where: str) -> Tool:
    function = entry.get("function", entry) if isinstance(entry, Mapping) else None
    if not isinstance(function, Mapping) or entry.get("type", "function") != "function":
        raise InputError(f"{where} must be a function, with a name and parameters")
    name, description = function.get("name"), function.get("description") or ""
    if not isinstance(name, str) or not NAME.fullmatch(name):
        raise InputError(f"{where} needs a name of 1 to 128 letters, digits or any of _.:/-")
    if not isinstance(description, str):
        raise InputError(f"the description of {name} must be a string")
    parameters = function.get("parameters") or {"type": "object", "properties": {}}
    if not _describes_an_object(parameters):
        raise InputError(f"the parameters of {name} must be the JSON schema of an object")
    return Tool(name, description, parameters, bool(function.get("strict")))


def _describes_an_object(schema: Any) -> bool:
    if not isinstance(schema, Mapping) or schema.get("type", "object") != "object":
        return False
    properties, required = schema.get("properties", {}), schema.get("required", [])
    names = isinstance(required, list | tuple) and all(isinstance(key, str) for key in required)
    return names and isinstance(properties, Mapping)
