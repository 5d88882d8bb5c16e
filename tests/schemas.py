"""Twenty schemas that differ in what they ask for, each with a request that suits it."""

from typing import Any

Schema = dict[str, Any]
TEXT: Schema = {"type": "string", "maxLength": 24}
INTEGER: Schema = {"type": "integer", "minimum": 0, "maximum": 5000}


def record(**properties: Schema) -> Schema:
    required = list(properties)
    return {
        "type": "object",
        "properties": properties,
        "required": required,
        "additionalProperties": False,
    }


def array_of(items: Schema, most: int = 3) -> Schema:
    return {"type": "array", "items": items, "maxItems": most}


def formatted(name: str) -> Schema:
    return {"type": "string", "format": name}


SCHEMAS: dict[str, Schema] = {
    "a person": record(name=TEXT, age=INTEGER),
    "a review's mood": record(mood={"enum": ["good", "bad", None, 3]}),
    "three colours": array_of(TEXT) | {"minItems": 3},
    "a place": record(lat={"type": "number", "minimum": -90, "exclusiveMaximum": 90}),
    "an order": record(
        lines=array_of(record(item=TEXT, count=INTEGER), 2), paid={"type": "boolean"}
    ),
    "a postcode": record(code={"type": "string", "pattern": "^[A-Z]{2}[0-9]{1,2} [0-9][A-Z]{2}$"}),
    "a meeting": record(day=formatted("date"), room=TEXT),
    "a server": record(address=formatted("ipv4"), id=formatted("uuid")),
    "a pet": {"anyOf": [record(cat=TEXT), record(dog=TEXT, tricks=INTEGER)]},
    "a shape": {
        "oneOf": [record(kind={"const": "circle"}, radius=INTEGER), record(kind={"const": "box"})]
    },
    "a family tree": {
        "$defs": {"node": record(name=TEXT, children=array_of({"$ref": "#/$defs/node"}, 1))}
    }
    | {"$ref": "#/$defs/node"},
    "a point": {
        "type": "array",
        "prefixItems": [INTEGER, INTEGER, TEXT],
        "items": False,
        "minItems": 3,
    },
    "a contact": record(name=TEXT, phone={"type": ["string", "null"], "maxLength": 12}),
    "a book": record(title=TEXT, year=INTEGER, series=TEXT) | {"required": ["title"]},
    "some prices": {"type": "object", "additionalProperties": INTEGER, "maxProperties": 3},
    "a price in cents": record(cents=INTEGER | {"multipleOf": 5}),
    "a Swiss town": record(**{"Größe": INTEGER, 'the "name"': TEXT | {"minLength": 4}}),
    "a train": {"allOf": [{"type": "object", "required": ["line"]}, record(line=TEXT)]},
    "a small matrix": array_of(array_of(INTEGER, 2), 2),
    "a greeting": {"type": "string", "minLength": 2, "maxLength": 40},
}
