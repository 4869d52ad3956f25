"""A good body, spoilt in one place at a time: the reply is never a 500, and a refusal says where."""

import json
import random

import pytest

# How many cases of a route are tried: a seeded few, or all.
COUNTS = [30, pytest.param(None, marks=pytest.mark.slow, id="all")]

_ABSENT, _NONSENSE = object(), [[{"": [None]}], 1.5]
_ODD = [_ABSENT, None, True, -1, 0, 0.5, 10**9 - 1, 10**30, float("nan"), float("inf")]
_ODD += ["", "x", "\0", "\ud800", "9" * 5000, [], [[]], [None], ["x"], [{}], _NONSENSE]
_ODD += [{}, {"type": []}, {"type": "x"}, {"\ud800": 1}]
_LIMITS = {"max_tokens", "max_output_tokens", "max_completion_tokens"}  # or an answer would run for seconds
_ODD_LIMITS = [-2, 0.5, "x", [], _NONSENSE]
# Refusals of a field that is well formed, and does not go with another or with the context.
_CONFLICTS = (
    "context holds",
    "List it in tools",
    "both give the answer's format",
    "both tools and functions",
)


def faults_in(site, route, good, count, free=()):
    """`free` has the names, or paths of three steps, that hold the user's own JSON or are not read."""
    site.http.post(route, json=good).raise_for_status()
    cases = [
        (path, value)
        for path in _paths(site, route, good)
        for value in (_ODD_LIMITS if path[0] in _LIMITS else _ODD)
    ]
    faults = []
    for path, value in random.Random(route).sample(cases, count or len(cases)):
        response = site.http.post(route, content=json.dumps(_spoilt(good, path, value)))
        if response.is_success:
            is_right = value is not _NONSENSE or any(own in free for own in (*path, path[:3]))
        else:
            is_right = response.is_client_error and _names(response.json()["error"], path[0])
        if not is_right:
            faults.append(f"{path} as {value!a:.30}: {response.status_code} {response.text:.300}")
    return faults


def check_outline(site, route, good):
    response = site.http.post(route, json=good | {"colour": "red"})
    assert (response.status_code, response.json()["error"]["param"]) == (400, "colour")
    for body in (b"", b"[]", b"null", b'"x"', b'{"model": ', b"\xff"):
        response = site.http.post(route, content=body)
        assert (response.status_code, "body" in response.json()["error"]["message"]) == (400, True)


def _names(error, field):
    message = error["message"]
    return (error["param"] or "").startswith(field) or any(words in message for words in (field, *_CONFLICTS))


def _paths(site, route, good):
    """Every place in the body, and every other field that the server describes and reads."""
    body = site.http.get("/openapi.json").json()["paths"][route]["post"]["requestBody"]
    fields = body["content"]["application/json"]["schema"]["properties"]
    read = (name for name, own in fields.items() if not own.get("description", "").startswith("Ignored"))
    return [*_places(good), *((name,) for name in read if name not in good)]


def _places(node, path=()):
    children = node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else ()
    for key, child in children:
        yield (*path, key)
        yield from _places(child, (*path, key))


def _spoilt(body, path, value):
    parent = body = json.loads(json.dumps(body))
    for key in path[:-1]:
        parent = parent[key]
    parent[path[-1]] = value
    if value is _ABSENT:
        del parent[path[-1]]
    return body
