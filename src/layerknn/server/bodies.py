"""The JSON bodies of the API, with the classes by name, and what its OpenAPI document says."""

import json
from datetime import UTC, datetime
from typing import Any

import jinja2
from fastapi import HTTPException

from layerknn.core import samples
from layerknn.core.classes import Classes
from layerknn.core.errors import some
from layerknn.core.parts import parts_of
from layerknn.core.tasks import Task
from layerknn.detector.assessment import Assessment
from layerknn.journal.outcomes import Outcome
from layerknn.journal.payloads import storable
from layerknn.journal.recorder import Recorded
from layerknn.server.inputs import MOST_PIXELS, MOST_SOUND_VALUES

# Of one request.
MOST_BYTES, MOST_INPUTS = 10 * 2**20, 1_000
# A part is listed if the answer is at least so likely to be wrong about it.
LEAST_DOUBT = 0.02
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


def check_size(size: int) -> None:
    if size > MOST_BYTES:
        raise HTTPException(413, f"A request may have up to {MOST_BYTES:,} bytes. Send several.")


def entries(body: bytearray, name: str) -> list[Any]:
    try:
        # Unlike faster readers, it takes half a surrogate pair, which then fails only its input.
        given = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise HTTPException(400, f"The body is no JSON: {error!s:.200}.") from None
    if not isinstance(given, dict) or not isinstance(found := given.get(name), list):
        raise HTTPException(422, f'The body is an object with a list: {{"{name}": [{{...}}]}}.')
    if others := given.keys() - {name}:
        # A segment beside the list would otherwise be dropped without a word.
        said = f'The body takes only "{name}". Move {some(sorted(others))} into its entries.'
        raise HTTPException(422, storable(said))
    if len(found) > MOST_INPUTS:
        raise HTTPException(413, f"A request may have up to {MOST_INPUTS:,} {name}. Send several.")
    return found


def outcome(given: Any, position: int, classes: Classes) -> Outcome:
    fields = given if isinstance(given, dict) and "label" in given else {}
    keys = [fields.get(name) for name in ("id", "record", "segment")]
    if keys[:2] == [None, None] or any(type(x) not in (int, str, type(None)) for x in keys):
        said = 'An outcome has a "label", and an "id" or a "record". No label was stored.'
        raise HTTPException(422, f"At position {position}: {said}")
    name, record, segment = ("" if x is None else str(x) for x in keys)
    label = _by_name(fields["label"], classes)
    return Outcome(f"At position {position}", name, record, segment, label)


def _by_name(label: Any, classes: Classes) -> Any:
    """Results go by name. So where classes are called "1" to "5", the number 1 is no index."""
    if not classes._numerals:
        return label
    if not isinstance(label, list):
        return samples.spelt(label) if type(label) in (int, float) else label
    are_flags = len(label) == classes.count and all(x in (0, 1) for x in label)
    return label if are_flags else [samples.spelt(x) if type(x) is int else x for x in label]


def verdict(record: Recorded, task: Task) -> dict[str, Any]:
    """What was served. An input that could not be judged has an `error`, and no answer."""
    found = {
        "id": record.id,
        "record": record.number,
        "answer": None if record.problem else task.to_json(record.answer),
        "accepted": record.accepted,
        "needs_review": record.needs_review,
        # The journal has single precision, whose further digits mean nothing.
        "answer_error_probability": float(f"{record.answer_error_probability:.7g}"),
    }
    return found | {"error": record.problem} if record.problem else found


def whole(record: Recorded, task: Task) -> dict[str, Any]:
    """The verdict, the input's segment and time, and a person's answer if there is one."""
    return verdict(record, task) | {
        "segment": record.segment or None,
        "time": moment(record.time),
        "label": None if record.label is None else task.to_json(record.label),
        "disputed": record.disputed,
        "reviewer": record.reviewer,
        "answered": record.answered and moment(record.answered),
    }


def doubtful_parts(record: Recorded, result: Assessment, row: int, task: Task) -> dict[str, Any]:
    """The tags or spans that the recorded answer may be wrong about, the most doubtful first."""
    if result._parts is None:
        return {}
    answered, found = set(parts_of(record.answer)), []
    rated = result._parts[row][["start", "end", "kind", "probability"]]
    for start, end, kind, chance in rated.tolist():
        is_in = (start, end, kind) in answered
        if (doubt := 1 - chance if is_in else chance) >= LEAST_DOUBT:
            span = {"start": start, "end": end} if end else {}
            part = {"label": task.classes.spelling(kind), **span, "in_answer": is_in}
            found.append((doubt, part | {"probability": round(chance, 4)}))
    return {"parts": [part for _, part in sorted(found, key=lambda x: -x[0])]}


def moment(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="seconds")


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
    _object(_VERDICT | {"parts": _field(_PARTS, "array")}, "id", "accepted"),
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
    """The OpenAPI `document` as a page that loads nothing else."""
    return jinja2.Template(_PAGE, autoescape=True).render(**document, dumps=json.dumps)
