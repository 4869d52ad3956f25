import pytest

from vlplat.placement.kv_cache import plan_kv_cache
from vlplat.protocol.errors import VlplatError
from vlplat.protocol.models import LaunchOptions

MIB = 2**20


def plan(free, host=True, **options):
    """A model of 128k positions, at 1 KiB a token."""
    return plan_kv_cache(LaunchOptions(**options), 131_072, 1024, 16, free, host)


def test_pool_is_sixteen_contexts_within_a_share_of_free_memory():
    assert (plan(9999 * MIB).context, plan(9999 * MIB).blocks * 16) == (32_768, 16 * 32_768)
    assert plan(100 * MIB).blocks * 16 == 50 * 1024
    assert plan(100 * MIB, host=False).blocks * 16 == 90 * 1024
    assert plan(100 * MIB, kv_cache="64MiB").blocks * 16 == 64 * 1024


@pytest.mark.parametrize("size", ["lots", "-1GiB", "4 TiBs", "9" * 400])
def test_what_is_not_a_size_is_refused(size):
    with pytest.raises(ValueError, match="is not a size"):
        LaunchOptions(kv_cache=size)


def test_default_context_is_shortened_with_a_notice():
    shortened = plan(16 * MIB)
    assert shortened.context == 8192
    assert "shortened" in shortened.notices[0]


@pytest.mark.parametrize(
    ("free", "options", "message"),
    [
        (16 * MIB, {"context": 16_384}, r"16,384 tokens needs 16\.0 MiB.*8\.0 MiB"),
        (4 * MIB, {}, "shorter --context"),
        (16 * MIB, {"kv_cache": "1GiB"}, r"asks for 1\.0 GiB, and 16\.0 MiB is free"),
    ],
)
def test_what_cannot_fit_is_refused_with_the_numbers(free, options, message):
    with pytest.raises(VlplatError, match=message):
        plan(free, **options)
