"""Structured output. The tiny model writes noise, so only the constraint can make it valid."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime

import jsonschema
import openai
import pytest

from .emulator import emulated
from .harness import TINY, request, serve
from .schemas import INTEGER, SCHEMAS, array_of, record
from .streams import Stream, Streams, undisturbed

ASK = [{"role": "user", "content": "Go"}]
# The text repeats, so that tokens are drafted, and the grammar has to overrule some.
REPEATING = {"regex": r"((north|south) line, stop [0-3]; ){14}end"}


def in_schema(schema):
    return {"type": "json_schema", "json_schema": {"name": "n", "schema": schema}}


def ask(node, **options):
    create = node.client().chat.completions.create
    return create(model="m", messages=ASK, max_tokens=400, seed=1, **options)


@pytest.mark.parametrize("schema", SCHEMAS.values(), ids=SCHEMAS)
def test_every_finished_answer_fits_its_schema(tiny, schema):
    # A quote is likelier, so that strings of any length end.
    choices = ask(tiny, response_format=in_schema(schema), n=6, logit_bias={"34": 3}).choices
    texts = [choice.message.content for choice in choices if choice.finish_reason == "stop"]
    assert len(texts) >= 3
    for text in texts:
        jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())


def test_white_space_is_bounded_however_much_the_model_wants_it(tiny):
    options = {"response_format": in_schema(record(a={"const": 1})), "temperature": 0}
    for liked in [{"32": 100}, {"10": 100, "9": 90}]:
        [choice] = ask(tiny, logit_bias=liked, **options).choices
        assert json.loads(choice.message.content) == {"a": 1} and choice.finish_reason == "stop"


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"structured_outputs": {"regex": r"\d{3}/[a-c]+\n€"}}, r"\d{3}/[a-c]+\n€"),
        ({"guided_regex": "a?"}, "a?"),
        ({"structured_outputs": {"choice": ["yes", 'n"o', "yes/é"]}}, 'yes|n"o|yes/é'),
        ({"guided_choice": ["a"], "ignore_eos": True}, "a"),
        ({"guided_json": '{"type": "boolean"}'}, "true|false"),
        ({"response_format": {"type": "json_object"}, "logit_bias": {"125": 20}}, r"\{.*\}"),
    ],
)
def test_each_way_to_ask_streamed_and_not(tiny, fields, pattern):
    [choice] = ask(tiny, extra_body=fields).choices
    assert re.fullmatch(pattern, choice.message.content, re.S) and choice.finish_reason == "stop"
    chunks = ask(tiny, extra_body=fields, stream=True)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == choice.message.content


def test_dates_are_in_the_calendar(tiny):
    schema = record(default={"type": "string", "format": "date-time", "uniqueItems": False})
    # With these biases alone, the model would write the year 0, 29 February and a 60th second.
    for liked in ["0", "920", "6920", "9206"]:
        bias = {str(ord(digit)): 90 - 15 * rank for rank, digit in enumerate(liked)} | {"46": -100}
        [choice] = ask(tiny, response_format=in_schema(schema), logit_bias=bias).choices
        assert datetime.fromisoformat(json.loads(choice.message.content)["default"].upper()).tzinfo


def chain(length):
    links = {f"d{i}": array_of({"$ref": f"#/$defs/d{i + 1}"}) for i in range(length)}
    return {"$defs": links | {f"d{length}": INTEGER}, "$ref": "#/$defs/d0"}


@pytest.mark.parametrize(
    ("schema", "named"),
    [
        (record(a=array_of(INTEGER) | {"uniqueItems": True}), "at $.properties.a.uniqueItems"),
        (
            {"$defs": {"a b": {"anyOf": [INTEGER, {"if": INTEGER}]}}, "$ref": "#/$defs/a b"},
            'at $.$defs["a b"].anyOf[1].if',
        ),
        ({"type": "integer", "minimum": 2**64}, "at $.minimum"),
        ({"not": INTEGER, "x-guidance": {"lenient": True}}, '"not"'),
        ({"type": "object", "minProperties": 2}, "minProperties"),
        ({"oneOf": [INTEGER, {"type": "number"}]}, "oneOf"),
        ({"type": "string", "pattern": "(?<=a)b"}, "look-around"),
        ({"$ref": "https://example.invalid/schema"}, "example.invalid"),
        (INTEGER | {"minimum": 6000}, "minimum"),
        ({"description": "a" * 2**20}, "1048576 bytes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_schema_that_cannot_be_enforced_is_refused_by_keyword(tiny, schema, named):
    with pytest.raises(openai.BadRequestError) as refused:
        ask(tiny, response_format=in_schema(schema))
    assert refused.value.param == "response_format.json_schema.schema"
    assert named in refused.value.body["message"]


def test_deep_and_large_constraints_bring_no_node_down(tiny):
    nested = INTEGER
    for _ in range(100):
        nested = array_of(nested)
    schemas = [
        chain(15000),
        nested,
        {"$ref": "#"},
        array_of(INTEGER, 10**9),
        {"enum": list(range(10**5))},
    ]
    regexes = [
        "(" * 5000 + ")" * 5000,
        "(a{1000}){1000}",
        "(a|b)*a(a|b){200}",
        "[",
        "",
        "a?" * 200000,
        "ab" * 400000,
    ]
    regexes += ["(a" * 120 + ")?" * 120, "|".join(map(str, range(10**5)))]
    deep = '{"items":' * 100 + '{"$ref":"#/$defs/NEXT"}' + "}" * 100
    links = {str(i): json.loads(deep.replace("NEXT", str(i + 1))) for i in range(980)}
    schemas += [{"$defs": links | {"980": {}}, "$ref": "#/$defs/0"}, {"const": "a" * 10**6}]
    links = {f"{i:x}": {"$ref": f"#/$defs/{i + 1:x}"} for i in range(34000)}
    schemas += [{"$defs": links | {f"{34000:x}": INTEGER}, "$ref": "#/$defs/0", "minimum": 1}]
    for fields in [{"guided_json": s} for s in schemas] + [{"guided_regex": r} for r in regexes]:
        body = json.dumps({"prompt": "a", "max_tokens": 20} | fields).encode()
        status, reply = request(f"{tiny.url}/v1/completions", body)
        assert status in (200, 400), reply


def test_draft_tokens_change_no_token():
    body = {"prompt": [1], "max_tokens": 400, "seed": 3, "structured_outputs": REPEATING}
    with serve(TINY, "--draft-tokens=0") as plain, serve(TINY, "--expert-nodes=2") as speculating:
        expected = Stream().read(plain.ready().url, body).chunks
        assert Stream().read(speculating.ready().url, body).chunks == expected
        drafted, accepted = (
            speculating.metric(f"spec_decode_num_{n}_tokens_total") for n in ["draft", "accepted"]
        )
    assert re.fullmatch(REPEATING["regex"], "".join(chunk["text"] for chunk in expected))
    assert 0 < accepted < drafted


def test_a_constrained_stream_outlives_its_track(cluster, tiny):
    body = {"prompt": [1], "max_tokens": 400, "structured_outputs": REPEATING}
    cases = undisturbed(tiny, [body | {"seed": seed} for seed in range(3)])
    cluster.etcd()
    cluster.node("expert")
    tracks = [cluster.node("track", "--draft-tokens=0") for _ in range(2)]
    router = cluster.router(TINY).ready()
    router.wait(lambda: router.metric("tracks") == 2, "both tracks")
    with Streams(router.url, cases, count=6) as streams:
        streams.wait(lambda: tracks[0].metric("sequences_running"), "its sequences")
        tracks[0].kill()
        streams.flow()
    assert router.metric("resumptions_total") > 0


def test_on_the_gpu_beside_a_request_without_one():
    with serve(TINY, "--device=cuda", env=emulated()) as node, ThreadPoolExecutor(2) as pool:
        create = node.ready().client().completions.create
        fields = [{"guided_regex": "[0-9]{12}"}, {}]
        bound, free = pool.map(
            lambda f: create(model="m", prompt="a", seed=1, extra_body=f), fields
        )
    assert bound.choices[0].text.isdigit() and not free.choices[0].text.isdigit()
