"""Schemas as Pydantic and zod write them. The tiny model writes noise, so only the constraint can
make an answer valid."""

import enum
import json
import pathlib
import sys
import uuid
from decimal import Decimal
from typing import Annotated, Literal

import jsonschema
import openai
import pytest
from pydantic import BaseModel, Field, HttpUrl, SecretStr

from .schemas import INTEGER, record
from .test_structured import ask, in_schema


class Line(enum.Enum):
    NORTH = "n"
    SOUTH = "s"
    RING = "r"


class Cat(BaseModel, extra="forbid"):
    kind: Literal["cat"] = "cat"


class Dog(BaseModel, extra="forbid"):
    kind: Literal["dog"]


def pydantic_schema(annotation):
    class Answer(BaseModel, extra="forbid"):
        value: annotation

    return Answer.model_json_schema()


MOST = sys.float_info.max
FLAG = {"type": "boolean"}
EMAIL = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"  # noqa: E501
PYDANTIC = {
    "int64": Annotated[int, Field(ge=-(2**63), le=2**63 - 1)],
    "uint64": Annotated[int, Field(ge=0, lt=2**64)],
    "above 2^60": Annotated[int, Field(gt=2**60 + 1)],
    "double": Annotated[float, Field(ge=-MOST, le=MOST)],
    "positive double": Annotated[float, Field(gt=0, le=MOST)],
    "decimal": Decimal,
    "path": pathlib.Path,
    "secret": SecretStr,
    "bytes": bytes,
    "uuid4": Annotated[uuid.UUID, Field(json_schema_extra={"format": "uuid4"})],
    "deprecated": Annotated[bool, Field(deprecated=True)],
    "set of an enum": set[Line],
    "set of seven": Annotated[set[Literal[1, 2, 3, 4, 5, 6, 7]], Field(min_length=3)],
    "map by an enum": dict[Line, bool],
    "tagged union": Annotated[Cat | Dog, Field(discriminator="kind")],
    "url": HttpUrl,
}
SCHEMAS = {name: pydantic_schema(annotation) for name, annotation in PYDANTIC.items()} | {
    "safe integer": {"type": "integer", "minimum": 1 - 2**53, "maximum": 2**53 - 1},
    "smallest double": {"type": "number", "minimum": 5e-324, "maximum": 1},
    "email": {"type": "string", "format": "email", "pattern": EMAIL, "maxLength": 12},
    "optional": {"anyOf": [{"not": {}}, FLAG]},
    "keys by a pattern": {
        "type": "object",
        "propertyNames": {"type": "string", "pattern": "^[a-c]+$"},
        "additionalProperties": FLAG,
        "maxProperties": 2,
    },
    "a taken pattern": record(s=FLAG) | {"patternProperties": {"^s$": FLAG}},
    "a partly taken one": record(s=INTEGER)
    | {"patternProperties": {"^(s|t)$": {"enum": [7, "a"]}}},
    "an open one": record(s1=FLAG) | {"patternProperties": {r"^s\d+$": FLAG}},
    "a taken class": record(**dict.fromkeys("abcdefghijké", FLAG))
    | {"patternProperties": {"^[a-ké]$": FLAG}},
    "one large integer": {"type": "integer", "minimum": 2**60, "maximum": 2**60},
    "a local time": {"type": "string", "format": "time", "pattern": r"^[01]\d:[0-5]\d$"},
    "an unused definition": FLAG | {"$defs": {"unused": {"uniqueItems": True}}},
}


@pytest.mark.parametrize("schema", SCHEMAS.values(), ids=SCHEMAS)
def test_no_answer_fails_and_every_finished_one_fits(tiny, schema):
    # A bias for commas leads to more keys and items, and one for nines to large numbers.
    texts = []
    for liked in [{'"': 3}, {'"': 2, ",": 4}, {'"': 3, "9": 4, "-": 4}]:
        bias = {str(ord(character)): bias for character, bias in liked.items()}
        choices = ask(tiny, response_format=in_schema(schema), n=4, logit_bias=bias).choices
        texts += [choice.message.content for choice in choices if choice.finish_reason == "stop"]
    assert len(texts) >= 3
    for text in texts:
        jsonschema.validate(json.loads(text), schema)


def optional(count, name="p"):
    return {"type": "object", "properties": {f"{name}{i}": FLAG for i in range(count)}}


@pytest.mark.parametrize(
    ("wide", "most"),
    [
        (optional, 480),
        (lambda n: {"anyOf": [record(**{f"p{i}": FLAG}) for i in range(n)]}, 1920),
        (lambda n: {"anyOf": [optional(10, f"p{i}_") for i in range(n)]}, 42),
        (lambda n: {"allOf": [optional(200), optional(n, "pp")]}, 280),
    ],
    ids=["properties", "cases", "both", "merged"],
)
def test_a_wide_place_is_followed_or_else_refused_beforehand(tiny, wide, most):
    def stream(count):
        schema, bias = record(a=FLAG, b=wide(count)), {"112": 30, "34": 20, "44": 20}
        return ask(tiny, response_format=in_schema(schema), stream=True, logit_bias=bias)

    assert '"p' in "".join(chunk.choices[0].delta.content or "" for chunk in stream(most))
    with pytest.raises(openai.BadRequestError, match=r"\$\.properties\.b"):
        stream(most + 1)
