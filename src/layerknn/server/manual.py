"""What the OpenAPI document says of the bodies, and a page of it that loads nothing else."""

import json
from typing import Any

import jinja2

from layerknn.server.batching import MOST_BYTES, MOST_INPUTS
from layerknn.server.inputs import MOST_PIXELS, MOST_SOUND_VALUES
from layerknn.server.results import LEAST_DOUBT

Json = dict[str, Any]
_REFUSALS = {
    400: "The body is no JSON.",
    401: "The token is missing or wrong.",
    404: "There is no such record.",
    413: f"The body has over {MOST_BYTES:,} bytes, or over {MOST_INPUTS:,} entries.",
    422: "The body is not as described.",
    429: "Too much is waiting. Try again after the seconds in Retry-After.",
    503: "The journal or the model does not answer. Try again.",
}


def _field(text: str, *types: str) -> Json:
    return {"description": text} | ({"type": list(types)} if types else {})


def _object(fields: Json, *required: str) -> Json:
    return {"type": "object", "properties": fields, "required": list(required)}


def _list(name: str, entry: Json, example: Json) -> Json:
    listed = {"type": "array", "items": entry, "maxItems": MOST_INPUTS}
    return _object({name: listed}, name) | {"examples": [{name: [example]}]}


_ID = _field("The input's own id.", "string", "integer")
_SEGMENT = _field("What the input belongs to, such as a customer.", "string", "integer", "null")
_LABEL = "A class's name, a list of tags, or a list of [start, end, type]."
_PARTS = (
    f"The tags or spans that the answer has wrong with a chance of {LEAST_DOUBT:.0%} or more, "
    "the most doubtful first. Each has its label, a span's start and end, whether it is in_answer, "
    "and the probability that it is true."
)
_VERDICT = {
    "id": _field("The input's own id, if it has one.", "string", "integer", "null"),
    "record": _field("Its number in the journal. A refused input has none.", "integer"),
    "answer": _field(_LABEL),
    "accepted": _field("Whether the answer may be used without a person.", "boolean"),
    "needs_review": _field("Whether a person should see it.", "boolean"),
    "answer_error_probability": _field("The probability that the answer is wrong.", "number"),
    "error": _field("Why there is no answer. With a record, the input went to review.", "string"),
}
INPUTS = _list(
    "inputs",
    _object(
        {
            "id": _field("With the same id and content, a retry is recorded once.", *_ID["type"]),
            "text": _field("A text.", "string"),
            "text_pair": _field("The second text, for a model of pairs.", "string"),
            "image": _field(f"An image file in base64, of up to {MOST_PIXELS:,} pixels.", "string"),
            "audio": _field(
                f"A sound file in base64, of up to {MOST_SOUND_VALUES:,} values.", "string"
            ),
            "x": _field("An array as nested lists. Several go by their own names.", "array"),
            "segment": _SEGMENT,
            "time": _field("When it arose, in ISO 8601 or seconds since 1970.", "string", "number"),
        }
    )
    | {"additionalProperties": _field("A table's columns are fields under their own names.")},
    {"id": "ticket-1042", "text": "I was charged twice", "segment": "acme"},
)
RESULTS = _list(
    "results",
    _object(
        _VERDICT | {"parts": _field(_PARTS, "array")},
        "id",
        "accepted",
    ),
    {"id": "ticket-1042", "record": 17, "answer": "billing", "accepted": True}
    | {"needs_review": False, "answer_error_probability": 0.004},
)
RECORD = _object(
    _VERDICT
    | {
        "segment": _SEGMENT,
        "time": _field("When the input arose.", "string"),
        "label": _field("A person's answer or a late label. It is null until one counts."),
        "disputed": _field("Whether reviewers differ, so that a lead has to settle it.", "boolean"),
        "reviewer": _field("Who gave the newest answer.", "string", "null"),
        "answered": _field("When they did.", "string", "null"),
    }
)
OUTCOMES = _list(
    "outcomes",
    _object(
        {
            "id": _ID,
            "record": _field("The record's number, in place of the id.", "integer"),
            "label": _field(_LABEL),
            "segment": _field("Where segments use the same ids.", *_SEGMENT["type"]),
        },
        "label",
    ),
    {"id": "ticket-1042", "label": "refund"},
)
STORED = _object(
    {
        "new": _field("The labels of inputs that had none.", "integer"),
        "changed": _field("Those that replaced another.", "integer"),
        "repeated": _field("Those that were stored already.", "integer"),
    }
)
STATUS = _object({}) | {"description": "What `layerknn status --json` prints."}

_PAGE = """<!doctype html><html lang="en"><meta charset="utf-8"><title>layerknn API</title>
<meta name="viewport" content="width=device-width, initial-scale=1">
<style>
body { font: 16px/1.5 system-ui, sans-serif; max-width: 54rem; margin: 2rem auto; padding: 0 1rem; }
th, td { text-align: left; vertical-align: top; padding: 0.15rem 1rem 0.15rem 0; }
pre { background: #f3f3f3; padding: 0.6rem; white-space: pre-wrap; }
</style>
{% macro body(title, content) %}
{% set schema = content.get("application/json", {}).get("schema", {}) %}
{% set fields = schema.get("properties", {}) %}
{% if fields %}<h3>{{ title }}</h3>
{% for example in schema.examples %}<pre>{{ dumps(example) }}</pre>{% endfor %}
{% set entry = (fields.values() | first).get("items", schema) %}
<table>{% for name, field in entry.properties.items() %}
<tr><th><code>{{ name }}</code><td>{{ field.description }}{% endfor %}</table>
{% if entry.additionalProperties %}<p>{{ entry.additionalProperties.description }}{% endif %}
{% endif %}{% endmacro %}
<h1>layerknn API</h1>
<p>{{ info.description }} Tools can read <a href="openapi.json">openapi.json</a>.
{% for path, methods in paths.items() %}{% for method, route in methods.items() %}
<h2><code>{{ method | upper }} {{ path }}</code></h2><p>{{ route.description }}
{% if route.requestBody %}{{ body("Request", route.requestBody.content) }}{% endif %}
{{ body("Response", route.responses["200"].get("content", {})) }}
<ul>{% for status, response in route.responses.items() if status != "200" %}
<li>{{ status }}: {{ response.description }}{% endfor %}</ul>
{% endfor %}{% endfor %}</html>"""


def described(takes: Json | None, gives: Json | None, *refusals: int) -> Json:
    """The keywords of a route that needs the token."""
    responses: dict[int, Json] = {
        x: {"description": _REFUSALS[x]} for x in sorted({401, *refusals})
    }
    extra: Json = {"security": [{"token": []}]}
    if gives:
        responses[200] = {"content": {"application/json": {"schema": gives}}}
    if takes:
        extra["requestBody"] = {
            "required": True,
            "content": {"application/json": {"schema": takes}},
        }
    return {"responses": responses, "openapi_extra": extra}


def page(document: Json) -> str:
    return jinja2.Template(_PAGE, autoescape=True).render(**document, dumps=json.dumps)
