"""The tutorial in docs/extending.md, followed to the letter."""

import json

import pytest

from tests.support import tutorials
from tests.support.local import Oracle, says
from tests.support.photos import photo, user
from tests.support.server import Site
from vlplat import conformance


def test_family_in_another_package_launches_on_the_native_engine(tiny, tmp_path):
    installed = tutorials.install("Add a model family", tmp_path, 'broken = "vlplat_absent:Family"\n')
    with Site(tmp_path / "home", PYTHONPATH=str(installed)) as site:
        listing = site.run("models")
        assert "llava-hf/vip-llava-7b-hf" in listing.stdout
        assert "'broken' failed to load: ModuleNotFoundError" in listing.stderr

        model = json.loads(
            site.run("launch", "--model", tiny("vipllava"), "--dtype=float32", "--json").stdout
        )
        assert (model["family"], model["backend"]) == ("vip-llava", "native")
        cat = photo("chelsea", (200, 120))
        reply = site.chat("vipllava", user(cat, "Describe."), max_tokens=12, logprobs=True).json()
        conformance.check("vipllava", site.url)
    logprobs = [token["logprob"] for token in reply["choices"][0]["logprobs"]["content"]]
    assert logprobs == pytest.approx(
        Oracle(tiny("vipllava")).generate([says(cat, "Describe.")]).logprobs, abs=2e-3
    )
