"""JSON schemas whose answers are short even when a model with random weights writes them."""


def _object(**properties):
    closed = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}


_WORD = {"type": "string", "maxLength": 6}
_COUNT = {"type": "integer", "minimum": -5, "maximum": 120}
_NODE = _object(value=_COUNT, next={"anyOf": [{"type": "null"}, {"$ref": "#/$defs/node"}]})
SCHEMAS = {
    "flat": _object(name=_WORD, age=_COUNT, member={"type": "boolean"}),
    "choice": {"enum": ["yes", "no", "żółw", 3, None, [1, {"a": "</s>"}]]},
    "list": {
        "type": "array",
        "items": _object(kind={"enum": ["a", "b"]}, size=_COUNT),
        "minItems": 1,
        "maxItems": 3,
    },
    "formats": _object(
        day={"type": "string", "format": "date"},
        code={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"},
    )
    | {"required": ["code"]},
    "recursive": {"$defs": {"node": _NODE}, "$ref": "#/$defs/node"},
}
