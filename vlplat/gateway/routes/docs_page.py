"""Serving the OpenAPI description, also as a page that has no script and loads nothing."""

import functools
import json
from collections.abc import Callable

from fastapi import APIRouter
from fastapi.responses import HTMLResponse, JSONResponse
from jinja2 import Environment

from vlplat.gateway.access import Requires
from vlplat.protocol.chat import Json

_HEADERS = {"Content-Security-Policy": "default-src 'none'; style-src 'unsafe-inline'"}
_BOUNDS = {"minimum": "from", "exclusiveMinimum": "above", "maximum": "up to", "maxItems": "items up to"}
_BOUNDS |= {"maxLength": "characters up to", "default": "default"}
_PAGE = """<!doctype html>
{%- macro kind(s) -%}
  {%- if "$ref" in s %}{% set name = s["$ref"].split("/")[-1] %}<a href="#{{ name }}">{{ name }}</a>
  {%- elif s.anyOf %}{% for one in s.anyOf %}{{ kind(one) }}{{ "" if loop.last else " or " }}{% endfor %}
  {%- elif "enum" in s or "const" in s %}{{ s.get("enum", [s.get("const")]) | map("json") | join(" or ") }}
  {%- elif s.type == "array" %}list of {{ kind(s.get("items", {})) }}
  {%- else %}{{ s.get("type", "anything") }}{% endif %}
  {%- for name, word in bounds.items() if s.get(name) is not none and s[name] is not mapping -%}
    <small>, {{ word }} {{ s[name] | json }}</small>{% endfor -%}
{%- endmacro %}
{%- macro fields(s) -%}
  {%- if s.properties %}<table>{% for name, own in s.properties.items() %}
    <tr><th>{{ name }}{{ " *" if name in s.get("required", ()) }}<td>{{ kind(own) }}<td>{{ own.description }}
  {%- endfor %}</table>{% else %}<p>{{ kind(s) }}{% endif -%}
{%- endmacro %}
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<title>vlplat API</title>
<style>
  :root { color-scheme: light dark; font: 15px/1.5 system-ui, sans-serif }
  body { max-width: 60rem; margin: 2rem auto; padding: 0 1rem }
  details, section { border-top: 1px solid #8884; padding: .5rem 0 }
  summary { cursor: pointer } summary code { font-weight: 600; margin-right: .5rem }
  table { border-collapse: collapse }
  th, td { padding: .15rem 1rem .15rem 0; text-align: left; vertical-align: top }
  th { font: 13px/1.7 ui-monospace, monospace } small { opacity: .7 } h3, h4 { margin: .5rem 0 .2rem }
</style>
<h1>vlplat {{ info.version }}</h1>
<p>{{ info.description }} A * marks a required field. For programs: <a href="openapi.json">openapi.json</a>.
<h2>Routes</h2>
{% for path, operations in paths.items() %}{% for method, o in operations.items() %}
<details><summary><code>{{ method | upper }} {{ path }}</code> {{ o.description }}</summary>
  <p><small>Key: {{ o.get("x-role", "none") }}</small>
  {% for p in o.get("parameters", ()) if p["in"] == "query" %}
    <p>?{{ p.name }}: {{ kind(p.schema) }}{% endfor %}
  {% if o.requestBody %}<h4>Body</h4>{{ fields(o.requestBody.content["application/json"].schema) }}{% endif %}
  {% for type, reply in o.responses["200"].content.items() %}
    <h4>Reply, as {{ type }}</h4>{{ fields(reply.get("x-event-data", reply.schema)) }}
  {% endfor %}<p>Or an error: {{ kind(o.responses["4XX"].content["application/json"].schema) }}
</details>{% endfor %}{% endfor %}
<h2>Types</h2>
{% for name, s in components.schemas | dictsort %}
<section id="{{ name }}"><h3>{{ name }}</h3>{{ s.description }}{{ fields(s) }}</section>
{% endfor %}
"""


def docs_routes(describe: Callable[[], Json]) -> APIRouter:
    routes, description = APIRouter(include_in_schema=False), functools.cache(describe)

    @routes.get("/openapi.json")
    @Requires("chat", takes_password=True)
    def show_json() -> JSONResponse:
        return JSONResponse(description())

    @routes.get("/docs")
    @Requires("chat", takes_password=True)
    def show_page() -> HTMLResponse:
        environment = Environment(autoescape=True)
        environment.filters["json"] = json.dumps
        page = environment.from_string(_PAGE).render(description(), bounds=_BOUNDS)
        return HTMLResponse(page, headers=_HEADERS)

    return routes
