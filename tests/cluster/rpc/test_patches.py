"""vlplat/cluster/rpc/transport.py patches xoscar. Each patch must still work, and still be needed."""

import subprocess
import sys

import pytest

HEAVY_IMPORTS = """
import asyncio, sys
sys.path.insert(0, sys.argv[1])
{prelude}
import xoscar

async def listen():
    async with await xoscar.create_actor_pool("127.0.0.1:0", n_process=0):
        print(sorted({{"scipy", "torch"}} & sys.modules.keys()))

asyncio.run(listen())
import scipy, torch
"""


@pytest.fixture
def heavy_imports(tmp_path):
    """What a process has imported once it listens. Empty packages stand in for the two slow ones."""
    (tmp_path / "torch.py").write_text("class Tensor: ...")
    (tmp_path / "scipy").mkdir()
    (tmp_path / "scipy/__init__.py").touch()
    (tmp_path / "scipy/sparse.py").write_text("class csr_matrix: ...")

    def run(prelude):
        command = [sys.executable, "-c", HEAVY_IMPORTS.format(prelude=prelude), tmp_path]
        return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.strip()

    return run


def test_xoscar_listens_without_torch_or_scipy_and_both_can_be_imported_later(heavy_imports):
    assert heavy_imports("from vlplat.cluster.rpc.transport import use_token; use_token('a')") == "[]", (
        "xoscar now imports it from another module. Import that one too, under the mask in transport.py."
    )


def test_xoscar_still_needs_the_mask(heavy_imports):
    assert heavy_imports("") == "['scipy', 'torch']", (
        "xoscar no longer imports both. Take what it leaves alone out of the mask in transport.py."
    )
