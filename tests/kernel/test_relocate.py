"""The kernel against its PyTorch twin. Needs only torch and triton.

With a GPU the kernel is compiled and run there; without one it runs in Triton's interpreter.
"""

from dataclasses import replace

import pytest
import torch

from scr_kernels import (
    Anchor,
    KVLayers,
    Moves,
    Rope,
    TorchRelocator,
    TritonRelocator,
    overlap,
    relocate,
)

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DTYPES = [torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn]


def rope(width, base=10_000.0, interleaved=False):
    return Rope(tuple((base ** -(torch.arange(0, width, 2) / width)).tolist()), interleaved)


GEOMETRIES = {
    "half-split": (2, 128, 128, [rope(128)] * 2),
    "interleaved": (3, 64, 64, [rope(64, interleaved=True)]),
    "partial": (1, 256, 256, [rope(64), rope(64, interleaved=True)]),
    "awkward sizes": (3, 80, 48, [rope(20), rope(80)]),
    "per layer": (2, 64, 64, [rope(64), Rope(), rope(64, 1e6), rope(32)]),
    "latent": (1, 64, 512, [rope(64, interleaved=True)] * 2),
    "no rope": (2, 32, 32, [Rope()]),
}


def pool(geometry, dtype, slots=300):
    heads, key_size, value_size, ropes = GEOMETRIES[geometry]
    torch.manual_seed(0)
    keys = [torch.randn(slots, heads, key_size).to(DEVICE, dtype) for _ in ropes]
    values = [torch.randn(slots, heads, value_size).to(DEVICE, dtype) for _ in ropes]
    if geometry == "latent":
        entries = [torch.cat(pair, dim=2) for pair in zip(values, keys, strict=True)]
        keys, values = (
            [e[..., value_size:] for e in entries],
            [e[..., :value_size] for e in entries],
        )
    return KVLayers(keys, values, ropes)


def moves(lengths=(1, 70, 0, 33, 8), shifts=(5, -131_072, 3, 0, 977)):
    slots = torch.randperm(300, generator=torch.Generator().manual_seed(1)).to(DEVICE)
    return Moves(slots[: sum(lengths)], slots[-sum(lengths) :], lengths, shifts)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("geometry", GEOMETRIES)
def test_equals_the_twin(geometry, dtype):
    before, expected, actual = (pool(geometry, dtype) for _ in range(3))
    TorchRelocator(expected)(moves())
    TritonRelocator(actual)(moves())
    others = torch.ones(300, dtype=torch.bool, device=DEVICE).index_fill(0, moves().targets, False)
    # One unit in the last place: the interpreter truncates where PyTorch rounds.
    info = torch.finfo(dtype)
    close = {"rtol": info.eps, "atol": max(info.eps * info.tiny, 1e-6)}
    for layer in range(len(before.ropes)):
        keys, values = actual.keys[layer].float(), actual.values[layer].float()
        torch.testing.assert_close(keys, expected.keys[layer].float(), **close)
        assert torch.equal(keys[others], before.keys[layer].float()[others])
        assert torch.equal(values, expected.values[layer].float())
        assert torch.equal(values[moves().targets], before.values[layer].float()[moves().sources])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float8_e4m3fn], ids=str)
@pytest.mark.parametrize("geometry", GEOMETRIES)
@pytest.mark.parametrize("target", [0, 10, 30, 200])
def test_the_twin_moves_consecutive_slots_as_it_does_others(geometry, dtype, target):
    sources, targets = (start + torch.arange(90, device=DEVICE) for start in (10, target))
    expected, actual = pool(geometry, dtype), pool(geometry, dtype)
    TorchRelocator(expected)(Moves(sources.flip(0), targets.flip(0), [90], [77], overlaps=True))
    TorchRelocator(actual)(Moves(sources, targets, [90], [77], overlaps=target < 100))
    buffers = ([*each.keys, *each.values] for each in (actual, expected))
    for found, wanted in zip(*buffers, strict=True):
        assert torch.equal(found.float(), wanted.float())


@pytest.mark.parametrize("relocator", [TorchRelocator, TritonRelocator])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float8_e4m3fn], ids=str)
@pytest.mark.parametrize("geometry", ["awkward sizes", "partial", "latent"])
@pytest.mark.parametrize("order", ["up by one", "down by 33", "shuffled", "same"])
def test_targets_may_overlap_sources(monkeypatch, relocator, dtype, geometry, order):
    monkeypatch.setattr(overlap, "SCRATCH_BYTES", 20_000)  # So a buffer takes several pieces.
    apart = moves()
    targets = {
        "up by one": apart.sources.roll(-1),
        "down by 33": torch.cat([apart.targets[:33], apart.sources[:-33]]),
        "shuffled": apart.sources[torch.randperm(len(apart.sources))],
        "same": apart.sources,
    }[order]
    expected, actual, before = (pool(geometry, dtype) for _ in range(3))
    relocator(expected)(apart)
    relocator(actual)(replace(apart, targets=targets, overlaps=True))
    others = torch.ones(300, dtype=torch.bool, device=DEVICE).index_fill(0, targets, False)
    buffers = ([*each.keys, *each.values] for each in (actual, expected, before))
    for found, wanted, old in zip(*buffers, strict=True):
        assert torch.equal(found.float()[targets], wanted.float()[apart.targets])
        assert torch.equal(found.float()[others], old.float()[others])


@pytest.mark.parametrize("relocator", [TorchRelocator, TritonRelocator])
@pytest.mark.parametrize("geometry", ["half-split", "partial", "per layer", "latent"])
@pytest.mark.parametrize("overlaps", [False, True])
def test_a_move_from_an_anchor_equals_one_move_from_where_it_was_saved(
    relocator, geometry, overlaps
):
    expected, actual = (pool(geometry, torch.float8_e4m3fn) for _ in range(2))
    memory = torch.zeros(64 * actual.anchor_bytes, dtype=torch.uint8)
    actual.keep_anchors_in(memory.pin_memory() if DEVICE == "cuda" else memory)
    first, second, third = torch.randperm(300, device=DEVICE)[:180].chunk(3)
    third = second.flip(0) if overlaps else third
    rows, lengths = [50, None, 26], [30, 10, 20]  # The first span goes around the end.
    saves, reads = ([row and Anchor(row, way) for row in rows] for way in (True, False))
    relocator(actual)(Moves(first, second, lengths, [7, 0, -90], saves))
    relocator(actual)(Moves(second, third, lengths, [500, 3, 0], reads, overlaps))
    relocator(expected)(Moves(first, third, lengths, [500, 3, 0]))
    for found, wanted in zip(actual.keys, expected.keys, strict=True):
        assert torch.equal(found.float()[third], wanted.float()[third])


@pytest.mark.parametrize("lengths", [[0, 0, 9], [9, 0, 0], [8, 8], [1, 0, 17, 2] * 7])
def test_each_tile_finds_its_span(lengths):
    expected, actual = pool("half-split", torch.float32), pool("half-split", torch.float32)
    move = moves(lengths, range(1, len(lengths) + 1))
    TorchRelocator(expected)(move)
    TritonRelocator(actual)(move)
    torch.testing.assert_close(actual.keys, expected.keys)


def test_the_host_sends_as_much_for_long_spans_as_for_short_ones(monkeypatch):
    sent, upload = [], TritonRelocator._upload
    monkeypatch.setattr(
        TritonRelocator, "_upload", lambda self, x: sent.append(x.nbytes) or upload(self, x)
    )
    relocate = TritonRelocator(pool("half-split", torch.float32))
    relocate(moves([1, 1], [3, 4]))
    relocate(moves([70, 70], [3, 4]))
    assert sent[:2] == sent[2:] != []


@pytest.mark.parametrize("relocator", [TorchRelocator, TritonRelocator])
def test_a_long_shift_keeps_its_precision(relocator):
    layers, move = pool("half-split", torch.float32), moves([20], [1_000_003])
    keys = layers.keys[0][move.sources].double()
    angles = 1_000_003 * torch.tensor(layers.ropes[0].frequencies, dtype=torch.float64)
    expected = torch.complex(*keys.chunk(2, -1)) * torch.exp(1j * angles).to(DEVICE)
    relocator(layers)(move)
    actual = torch.complex(*layers.keys[0][move.targets].double().chunk(2, -1))
    assert (actual - expected).abs().max() < 2e-6


@pytest.mark.parametrize("relocator", [TorchRelocator, TritonRelocator])
def test_fp8_saturates(relocator):
    layers, move = pool("half-split", torch.float8_e4m3fn), moves([4], [1])
    layers.keys[0].copy_(torch.full(layers.keys[0].shape, 448.0))
    relocator(layers)(move)
    moved = layers.keys[0].float()[move.targets]
    assert moved[0, 0, 64] == 448  # 448 (sin 1 + cos 1) is out of range.
    assert moved.isfinite().all()


@pytest.mark.parametrize("native", [False, True], ids=["before sm_89", "from sm_89"])
@pytest.mark.parametrize("interleaved", [False, True])
def test_every_fp8_value_turns_and_rounds_as_in_pytorch(monkeypatch, native, interleaved):
    if native and DEVICE == "cuda" and not relocate.converts_fp8(torch.device(DEVICE)):
        pytest.skip("this card has no e4m3")
    monkeypatch.setattr(relocate, "converts_fp8", lambda _: native)
    finite = torch.tensor([bits for bits in range(256) if bits & 0x7F != 0x7F], dtype=torch.uint8)
    drawn = torch.randint(254, (300, 2, 128), generator=torch.Generator().manual_seed(0))
    move, found = moves([40, 100], [0, 77]), []
    assert len(drawn[move.sources[:40].cpu()].unique()) == 254
    for relocator in (TritonRelocator, TorchRelocator):
        keys, values = (finite[drawn].to(DEVICE).view(torch.float8_e4m3fn) for _ in "kv")
        relocator(KVLayers([keys], [values], [rope(128, interleaved=interleaved)]))(move)
        found.append(keys.float()[move.targets])
    assert torch.equal(found[0][:40], found[1][:40])
    # A fused multiply and add may round the other way at a tie.
    assert (found[0] != found[1]).float().mean() < 1e-4


def test_one_fp8_move_adds_one_rounding():
    layers, exact = pool("half-split", torch.float8_e4m3fn), pool("half-split", torch.float32)
    for rounded, wide in zip(layers.keys, exact.keys, strict=True):
        wide.copy_(rounded)
    for each in (layers, exact):
        TorchRelocator(each)(moves())
    assert torch.equal(layers.keys[0].float(), exact.keys[0].to(torch.float8_e4m3fn).float())


def test_offsets_beyond_32_bits():
    slots = 2**31 // 128 + 64
    if DEVICE == "cuda" and torch.cuda.mem_get_info()[0] < 10 << 30:
        pytest.skip("needs 10 GiB of free GPU memory")
    # Never touched but for a few rows, so on a CPU it takes no real memory.
    keys, values = (torch.empty(slots, 1, 128, dtype=torch.float16, device=DEVICE) for _ in "kv")
    keys[-1], values[-1], keys[-2], values[-2] = 1, 2, 0, 0
    source, target = torch.tensor([[slots - 1], [slots - 2]], device=DEVICE)
    TritonRelocator(KVLayers([keys], [values], [rope(128)]))(Moves(source, target, [1], [0]))
    assert (keys[-2] == 1).all()
    assert (values[-2] == 2).all()


def test_bad_arguments_are_named():
    keys = torch.zeros(4, 2, 16)
    with pytest.raises(ValueError, match="contiguous"):
        KVLayers([keys.transpose(0, 1)], [keys], [Rope()])
    with pytest.raises(ValueError, match="exceed keys of size 16"):
        KVLayers([keys], [keys], [rope(32)])
    with pytest.raises(ValueError, match="targets must be 2"):
        Moves(torch.arange(2), torch.arange(3), [2], [0])


@pytest.mark.gpu
def test_never_waits_for_the_device():
    layers, twin, move = pool("per layer", torch.float32), pool("per layer", torch.float32), moves()
    relocate = TritonRelocator(layers)
    relocate(moves([1], [0]))  # Compiles.
    torch.cuda.set_sync_debug_mode("error")
    try:
        relocate(move)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    TorchRelocator(twin)(moves([1], [0]))
    TorchRelocator(twin)(move)
    torch.testing.assert_close(layers.keys, twin.keys)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_rounds_to_nearest(dtype):
    expected, actual = pool("half-split", dtype), pool("half-split", dtype)
    TorchRelocator(expected)(moves())
    TritonRelocator(actual)(moves())
    assert (actual.keys[0].float() != expected.keys[0].float()).float().mean() < 1e-3
