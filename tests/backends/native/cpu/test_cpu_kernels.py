"""Seeded properties of the compiled kernels against plain torch, for each build that this processor runs."""

import ctypes
import math
import platform
import random
import threading
import time
from dataclasses import replace

import pytest
import torch

from vlplat.backends.native.cpu.check import check_full_attention, check_layer, check_matrices
from vlplat.backends.native.cpu.full_attention import FullAttention
from vlplat.backends.native.cpu.library import (
    AmxFields,
    Dot,
    Library,
    best_library,
    torch_amx,
    usable_libraries,
)
from vlplat.backends.native.cpu.matrix import Format, PackedMatrix, Rounding
from vlplat.backends.native.cpu.step import CompiledAttention
from vlplat.backends.native.layers.int8 import Int8Linear, random_matrix
from vlplat.backends.native.step import StepChunk
from vlplat.models.specs import AttentionSpec, DeltaNetSpec, ExpertsSpec, LayerSpec, MlpSpec, RopeSpec
from vlplat.models.weights.projection import Fp8Matrix, Int4Matrix, Int8Matrix
from vlplat.models.weights.rounding import round_to_int4, round_to_int8


@pytest.fixture(params=usable_libraries(), ids=lambda library: library.name)
def library(request):
    before = torch.get_num_threads()
    yield request.param
    torch.set_num_threads(before)


def seeded(count):
    """Some with several threads, whose waiting is slow on a busy machine."""
    for seed in range(count):
        torch.set_num_threads(3 if seed % 10 == 9 else 1)
        yield random.Random(seed), torch.Generator().manual_seed(seed)


def test_every_format_multiplies_as_torch_does(library):
    for rng, generator in seeded(40):
        rows = rng.choice([rng.randint(1, 16), rng.randint(17, 210)])
        shape = rows, rng.choice([1, 128, rng.randint(2, 1700)]), rng.choice([1, 32, rng.randint(2, 300)])
        check_matrices(library, generator, shape, rng.choice([None, "tanh", "none"]))


@pytest.mark.parametrize("rounding", [Rounding.SHORTS, Rounding.BYTES])
def test_inputs_that_rounding_keeps_give_exact_sums_even_at_the_largest_codes(library, rounding):
    for rng, generator in seeded(12):
        outputs, inputs, evenness = rng.randint(1, 40), 64 * rng.randint(1, 9), rng.choice([0, 0.5, 1])
        x, weight = (
            (torch.rand(count, inputs, generator=generator) < share) * 2.0 - 1
            for count, share in ((rng.randint(1, 20), evenness), (outputs, rng.choice([0, 0.5, 1])))
        )
        x[:, ::64] *= -1  # so that bytes span their whole range
        codes = (weight.T.view(-1, 64, outputs) > 0).byte() * 15
        far_zeros = torch.full((outputs, -(-inputs // 128)), -128, dtype=torch.int8)
        for held in (
            weight,
            weight.bfloat16(),
            *(round_to_int8(weight, bits=bits) for bits in (7, 8)),
            replace(round_to_int8(weight), zeros=far_zeros),
            Int4Matrix(codes, codes[:, 0] // 5, torch.ones(len(codes[:, 0]), outputs)),
        ):
            dense = held.float() if torch.is_tensor(held) else held.dense()
            y = PackedMatrix(library, held, None, None, rounding)(x)
            torch.testing.assert_close(y, x @ dense.T, atol=1e-3, rtol=0)


def test_each_format_takes_the_dot_product_that_the_processor_has(library):
    weight, dots = torch.randn(40, 256), library.dots

    def chosen(held, rounding):
        return PackedMatrix(library, held, None, None, rounding).format

    widens_bfloat16 = Dot.SHORTS not in dots
    assert chosen(weight, Rounding.SHORTS) == Format.INT16
    assert (chosen(weight.bfloat16(), Rounding.SHORTS) == Format.BFLOAT16) == (
        Dot.BFLOAT16 in dots or widens_bfloat16
    )
    for bits, needed in ((7, Dot.BYTES), (8, Dot.WIDE_BYTE_SUMS)):
        assert (chosen(round_to_int8(weight, bits=bits), Rounding.BYTES) == Format.INT8_QUADS) == (
            needed in dots
        )


BRGEMM = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 6, ctypes.c_bool, *[ctypes.c_void_p] * 3, ctypes.c_bool)


def test_amx_is_handed_tiles_as_onednn_lays_them_out(library):
    if "bf16" not in library.variant:
        pytest.skip("only a build with bfloat16 products uses AMX")
    calls = []

    def at(address, dtype, *shape):
        memory = (ctypes.c_char * (math.prod(shape) * dtype.itemsize)).from_address(address)
        return torch.frombuffer(memory, dtype=dtype).view(shape)

    @BRGEMM
    def multiply(m, n, k, a_stride, b_stride, c_stride, adds, a, b, c, in_pairs):
        calls.append((adds, in_pairs))
        right = at(b, torch.bfloat16, k // 2, b_stride, 2)[:, :n].transpose(1, 2).flatten(0, 1)
        at(c, torch.float32, m, c_stride)[:, :n] += (
            at(a, torch.bfloat16, m, a_stride)[:, :k].float() @ right.float()
        )

    release = ctypes.CFUNCTYPE(None, ctypes.c_bool)(lambda _: calls.append("released"))
    tiles = Library(
        library.variant, AmxFields(*(ctypes.cast(f, ctypes.c_void_p) for f in (multiply, release)))
    )
    for rng, generator in seeded(4):
        check_matrices(
            tiles, generator, (rng.randint(16, 120), rng.randint(128, 600), rng.randint(1, 70)), None
        )
        assert calls[-1] == "released"
    assert set(calls) == {(True, True), "released"}


@pytest.mark.skipif(platform.machine() != "x86_64", reason="AMX is x86's")
def test_torchs_brgemm_takes_the_arguments_that_amx_is_given():
    """Without its tiles, which most processors lack."""
    a, b, c = torch.randn(5, 12).bfloat16(), torch.randn(8, 9).bfloat16(), torch.ones(5, 11)
    addresses = a.data_ptr(), b.data_ptr(), c.data_ptr()
    BRGEMM(torch_amx(on_any_processor=True).multiply)(5, 7, 8, 12, 9, 11, True, *addresses, False)
    torch.testing.assert_close(c[:, :7], 1 + a[:, :8].float() @ b[:, :7].float())


def test_float16_cache_rounds_as_torch_does_and_stays_finite(library):
    spec = AttentionSpec(1, 1, 250, RopeSpec(torch.zeros(0), []))
    for _, generator in seeded(5):
        values = torch.randn(1, 500, generator=generator) * torch.logspace(-9, 6, 250).repeat(2)
        values[0, 300], cache = torch.nan, torch.zeros(16, 500, dtype=torch.float16)
        step = CompiledAttention(library, spec, [StepChunk(0, 1, [0], 0, [0])])
        output = step(torch.zeros(1, 250), values, cache)
        expected = values[:, 250:].clamp(-65504, 65504).half().float()
        torch.testing.assert_close(output, expected, atol=0, rtol=0, equal_nan=True)


def test_key_that_draws_half_the_attention_leaves_the_rest_theirs(library):
    queries, keys, values = (
        torch.zeros(1, 1, 128, 4),
        torch.zeros(1, 1, 20_000, 4),
        torch.ones(1, 1, 20_000, 4),
    )
    queries[..., 0], keys[0, 0, 0, 0], values[0, 0, 0] = 1, math.log(20_000), 0
    output = FullAttention(library, rounds=True)(queries, keys, values, 1)
    torch.testing.assert_close(output, torch.full_like(output, 0.5), atol=0.01, rtol=0)


def test_int4_takes_groups_of_any_size_in_any_order(library):
    for rng, generator in seeded(30):
        groups, size, outputs = (
            rng.randint(1, 9),
            rng.choice([32, 128, rng.randint(1, 300)]),
            rng.randint(1, 70),
        )
        codes, zeros = (
            torch.randint(16, shape, generator=generator, dtype=torch.uint8)
            for shape in ((groups, size, outputs), (groups, outputs))
        )
        order = rng.choice([None, torch.randperm(groups * size, generator=generator)])
        matrix = Int4Matrix(
            codes, zeros, torch.randn(groups, outputs, generator=generator).half() / 100, order
        )
        x = torch.randn(rng.randint(1, 30), groups * size, generator=generator)
        for rounding, given in ((Rounding.NONE, x), (Rounding.SHORTS, x.sign())):
            y = PackedMatrix(library, matrix, None, None, rounding)(given)
            torch.testing.assert_close(y, given @ matrix.dense().T, atol=2e-5, rtol=0)


def test_8_bit_codes_take_groups_of_any_size_in_any_order(library):
    for rng, generator in seeded(60):
        inputs, kind = rng.randint(1, 700), rng.choice([Fp8Matrix, Int8Matrix])
        group, has_zeros = rng.choice([128, inputs, rng.randint(1, 300)]), rng.random() < 0.5
        shape = rng.randint(1, 70), inputs
        matrix = random_matrix(kind, generator, shape, group, has_zeros and kind is Int8Matrix)
        matrix = replace(matrix, inputs=rng.choice([None, torch.randperm(inputs, generator=generator)]))
        x = torch.randn(rng.randint(1, 30), inputs, generator=generator)
        for multiply in (PackedMatrix(library, matrix, None), Int8Linear(matrix, None, x.device)):
            torch.testing.assert_close(multiply(x), x @ matrix.dense().T, atol=2e-5, rtol=0)
        y = PackedMatrix(library, matrix, None, None, Rounding.SHORTS)(x.sign())
        torch.testing.assert_close(y, x.sign() @ matrix.dense().T, atol=2e-5, rtol=0)


def test_every_fp8_code_is_widened_exactly(library):
    codes = torch.tensor([[code] for code in range(-128, 128) if code & 127 != 127], dtype=torch.int8)
    matrix, values = Fp8Matrix(codes, torch.ones(codes.shape)), codes.view(torch.float8_e4m3fn).float()
    assert torch.equal(matrix.dense(), values)
    assert torch.equal(PackedMatrix(library, matrix, None)(torch.ones(1, 1)), values.T)


def test_layer_with_paged_attention_equals_the_torch_layer(library):
    for rng, generator in seeded(20):
        kv_heads, head_dim = rng.randint(1, 3), rng.choice([2, 6, 16, 64, 72, 128])
        heads, norms = kv_heads * rng.choice([1, 3, 7, 16]), rng.choice([(), ("query", "key")])
        options = {"gated": rng.random() < 0.5, "sees_whole_images": rng.random() < 0.5}
        options["window"] = rng.choice([None, 1, 16, rng.randint(2, 60)])
        rope = RopeSpec(torch.zeros(rng.randint(0, head_dim // 2)), [])
        attention = AttentionSpec(heads, kv_heads, head_dim, rope, qk_norms=norms, **options)
        spec = LayerSpec(rng.randint(2, 150), 1e-5, attention, MlpSpec(rng.randint(1, 200)))
        lengths = [
            (rng.randint(1, 70), rng.choice([1, rng.randint(1, 40)])) for _ in range(rng.randint(1, 4))
        ]
        check_layer(library, generator, spec, lengths)


def test_delta_net_token_by_token_equals_the_chunked_torch_layer(library):
    for rng, generator in seeded(20):
        key_heads, sizes = rng.randint(1, 3), [rng.choice([3, 16, 40, 128]) for _ in range(2)]
        mixer = DeltaNetSpec(key_heads, key_heads * rng.randint(1, 3), *sizes, rng.randint(1, 5))
        spec = LayerSpec(rng.randint(2, 150), 1e-5, mixer, MlpSpec(9), zero_centred_norms=True)
        lengths = [(rng.choice([1, 2, 64, 150]), rng.choice([1, 70])) for _ in range(rng.randint(1, 4))]
        check_layer(library, generator, spec, lengths)


def test_layer_with_experts_equals_the_torch_layer(library):
    for rng, generator in seeded(20):
        count, activation = rng.choice([1, 16, rng.randint(2, 20)]), rng.choice(["silu", "gelu_tanh"])
        shared = rng.choice([None, MlpSpec(rng.randint(1, 200), activation=activation)])
        sizes = count, rng.randint(1, min(count, 8)), rng.randint(1, 150)
        experts = ExpertsSpec(*sizes, rng.random() < 0.5, shared, activation)
        spec = LayerSpec(rng.randint(2, 150), 1e-5, DeltaNetSpec(1, 1, 4, 4, 2), experts)
        check_layer(library, generator, spec, [(rng.choice([1, 2, 30, 150]), 1)])


def test_encoders_attention_equals_torchs(library):
    for rng, generator in seeded(20):
        keys = rng.choice([1, 128, rng.randint(2, 600)])
        shape = rng.randint(1, 2), keys, rng.randint(1, 3), rng.choice([4, 20, 64, 72, 128])
        check_full_attention(library, generator, shape, rng.choice([keys, rng.randint(1, 200)]))


@pytest.mark.parametrize("rounding", Rounding)
def test_row_gives_the_same_bits_in_any_batch_and_a_nan_stays_in_its_row(library, rounding):
    weight, x = torch.randn(70, 896), torch.randn(120, 896)
    x[5, 300] = torch.nan
    for held in (
        weight,
        weight.bfloat16(),
        round_to_int8(weight),
        round_to_int8(weight, bits=7),
        round_to_int4(weight),
    ):
        multiply = PackedMatrix(library, held, None, "tanh", rounding)
        whole = multiply(x)
        assert whole.isnan().sum(1).tolist() == [70 * (row == 5) for row in range(120)]
        ends = (30,) if multiply.fields.amx else (7, 9, 30)  # its tiles add in an order of their own
        assert all(torch.equal(multiply(x[6:end]), whole[6:end]) for end in ends)


@pytest.mark.parametrize("rounding", Rounding)
def test_rows_read_back_are_the_weights_that_multiply(library, rounding):
    for rng, generator in seeded(5):
        weight = torch.randn(rng.randint(1, 90), rng.randint(1, 300), generator=generator)
        ids = torch.randint(len(weight), (20,), generator=generator)
        for held in (
            weight,
            weight.bfloat16(),
            weight.half(),
            *(round_to_int8(weight, bits=n) for n in (7, 8)),
        ):
            dense = held.float() if torch.is_tensor(held) else held.dense()
            rounded = rounding != Rounding.NONE and torch.is_tensor(held)
            tolerance = float(weight.abs().max()) / 4000 * rounded
            rows = PackedMatrix(library, held, None, None, rounding).rows(ids)
            torch.testing.assert_close(rows, dense[ids], atol=tolerance, rtol=0)


@pytest.mark.parametrize(
    ("weight", "kept"),
    [
        (torch.linspace(-1, 1, 64), Format.FLOAT32),
        (torch.full((64,), 2.0**17), Format.BFLOAT16),
        (torch.logspace(-7, 4, 64).half().float(), Format.FLOAT16),
    ],
)
def test_weights_are_kept_in_the_narrowest_format_that_loses_nothing(library, weight, kept):
    matrix = PackedMatrix(library, weight.view(8, 8), None)
    assert (matrix.format, torch.equal(matrix(torch.eye(8)), weight.view(8, 8).T)) == (kept, True)


def test_wrong_input_is_refused_before_compiled_code_reads_it():
    matrix = PackedMatrix(best_library(), torch.ones(4, 8), None)
    for x, words in [
        (torch.ones(1, 7), "8 inputs was given 7"),
        (torch.ones(1, 8).half(), "needs contiguous"),
    ]:
        with pytest.raises((ValueError, TypeError), match=words):
            matrix(x)
    assert matrix(torch.ones(0, 8)).shape == (0, 4)


def test_other_threads_run_while_a_kernel_does():
    matrix, x = PackedMatrix(Library("portable"), torch.ones(2048, 2048), None), torch.ones(1000, 2048)
    (working := threading.Thread(target=matrix, args=(x,))).start()
    turns = 0
    while working.is_alive():
        time.sleep(0.001)
        turns += 1
    assert turns > 8
