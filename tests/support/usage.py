"""Adding up what replies say, and what GET /v1/usage says, in the same words."""

import json
from collections import Counter

COUNTS = ("requests", "prompt_tokens", "completion_tokens", "cached_tokens", "images")


def reported(site, headers=None, **query):
    """Of all days, since a test may run through midnight."""
    response = site.http.get("/v1/usage", params=query, headers=headers)
    assert response.is_success, response.text
    return sum((Counter({name: row[name] for name in COUNTS}) for row in response.json()["data"]), Counter())


def told(response, images=0):
    """By a reply of any API, whole or streamed."""
    assert response.is_success, response.text
    events = [line[6:] for line in response.text.split("\n") if line.startswith("data: {")]
    bodies = [body.get("response", body) for body in map(json.loads, events or [response.text])]
    usage = [body["usage"] for body in bodies if body.get("usage")][-1]
    details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details") or {}
    read = usage.get("cache_read_input_tokens", 0)  # which Anthropic's input_tokens leaves out
    return +Counter(
        requests=1,
        prompt_tokens=usage.get("prompt_tokens", usage.get("input_tokens")) + read,
        completion_tokens=usage.get("completion_tokens", usage.get("output_tokens", 0)),
        cached_tokens=details.get("cached_tokens", read),
        images=images,
    )
