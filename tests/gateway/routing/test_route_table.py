"""Finding a model by what it was launched from."""

import asyncio
from unittest.mock import AsyncMock

import pytest

from vlplat.gateway.routing.route_table import RouteTable
from vlplat.protocol.cluster import Route, RouteUpdate
from vlplat.protocol.errors import VlplatError
from vlplat.protocol.models import ModelInfo


def resolve(asked, **models):
    routes = {
        name: Route(ModelInfo(id=name, created=0, status="READY", **own), name, {}, 1, True, None)
        for name, own in models.items()
    }
    table = RouteTable(AsyncMock(call=AsyncMock(return_value=RouteUpdate("s", 1, routes, None))))
    return asyncio.run(table.resolve(asked))


@pytest.mark.parametrize("source", ["Qwen/VL", "modelscope:Qwen/VL", "Qwen/VL:Q4_K_M"])
def test_hub_id_finds_the_model_and_not_its_fine_tune(source):
    tuned = {"source": source, "options": {"lora": "me/adapter"}}
    assert resolve("qwen/vl", a={"source": source}, b=tuned, c={"source": "Qwen/VL2"}) == "a"


def test_hub_id_of_two_models_is_refused_with_their_names():
    with pytest.raises(VlplatError, match="runs under several names: a, b"):
        resolve("Qwen/VL", a={"source": "Qwen/VL"}, b={"source": "Qwen/VL"})


def test_server_answers_to_a_source_and_counts_it_under_the_name(site):
    def counted():
        lines = site.http.get("/metrics").text.splitlines()
        return [line for line in lines if line.startswith("vlplat_requests_total") and '"tiny"' in line]

    before, source = counted(), site.http.get("/v1/models/tiny").json()["source"]
    reply = site.chat(source, {"role": "user", "content": "Hi"}, max_tokens=1).json()
    assert (reply["model"], counted() != before) == (source, True)
    assert site.http.get("/v1/models/Qwen%2Fabsent").json()["error"]["code"] == "model_not_found"
