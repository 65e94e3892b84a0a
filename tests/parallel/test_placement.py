"""Cutting a tensor into the ranks' parts, and the way back: as a model's file, and as an optimizer's state."""

import math
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import ml_dtypes
import numpy as np
import paddle
import pytest

from paddle_sft import InputError
from paddle_sft.arrays import in_row_order
from paddle_sft.checkpoint.optimizer_state import open_state, write_state
from paddle_sft.files import checksum_of
from paddle_sft.formats import tensor_writing
from paddle_sft.parallel.group import Group
from paddle_sft.parallel.part import Part
from paddle_sft.parallel.placement import Placement, assemble
from paddle_sft.parallel.transfer import to_host
from tests.support.checkpoints import read_state


def random_whole(random):
    return random.normal(size=random.choice([*range(1, 20), *[12] * 12], random.integers(1, 4))).astype(np.float32)


def random_placements(random, shape):
    axis, tensor, shards = (int(random.integers(*limits)) for limits in [(len(shape),), (1, 5), (1, 5)])
    block = tuple(math.ceil(size / tensor) if i == axis else size for i, size in enumerate(shape))
    length = math.ceil(math.prod(block) / shards) + int(random.integers(3))
    sections = ()
    if shape[axis] % tensor == 0:
        # Up to three, as in a fused layer.
        ends = np.unique([*random.integers(1, block[axis] + 1, 2), block[axis]])
        sections = tuple((tensor * np.diff(ends, prepend=0)).tolist())
    flats = [(n * length, (n + 1) * length) if shards > 1 else None for n in range(shards)]
    return [
        Placement(shape, block, axis, rank * block[axis], flats[n], sections)
        for rank, n in random.permutation(list(np.ndindex(tensor, shards))).tolist()
    ]


class ThreadsAsRanks:
    """A world that can gather, but not send a tensor."""

    def __init__(self, rank, board, barrier):
        self.rank, self.is_first, self._board, self._barrier = rank, rank == 0, board, barrier

    def gather(self, value):
        self._board[self.rank] = value
        self._barrier.wait()
        values = list(self._board)
        self._barrier.wait()
        return values


def write_on_ranks(folder, held):
    """Each rank's future."""
    board, barrier = [None] * len(held), Barrier(len(held), timeout=30)
    with ThreadPoolExecutor(len(held)) as pool:
        return [pool.submit(write_state, folder, own, ThreadsAsRanks(n, board, barrier)) for n, own in enumerate(held)]


@pytest.mark.parametrize("seed", range(60))
def test_each_rank_reads_only_its_part_and_the_parts_make_the_whole(seed):
    random = np.random.default_rng(seed)
    whole = random_whole(random).astype([np.float32, np.float16, ml_dtypes.bfloat16][seed % 3], order="CF"[seed % 2])
    parts = []
    for placement in random_placements(random, whole.shape):

        def read(index, placement=placement):
            assert whole[index].size <= math.prod(placement.shape) + 2 * math.prod(placement.block_shape[1:])
            return whole[index]

        parts.append((placement, placement.cut(read)))
    assert sum(np.count_nonzero(to_host(part)) for _, part in parts) == whole.size, "padding holds zeros"
    for transposed in (False, True) if whole.ndim == 2 else (False,):
        found = assemble(whole.shape, iter(parts), transposed)
        np.testing.assert_array_equal(found.astype(np.float32), (whole.T if transposed else whole).astype(np.float32))
        assert found.flags.c_contiguous


@pytest.mark.parametrize("seed", range(30))
def test_state_that_any_ranks_wrote_is_read_by_any_others(seed, tmp_path):
    random = np.random.default_rng(seed)
    whole = random_whole(random)
    replicated = random_placements(random, whole.shape) * int(random.integers(1, 3))
    held = [{"m/w": (placement, placement.cut(whole.__getitem__))} for placement in replicated]
    written = write_on_ranks(tmp_path, held)[0].result()
    assert written == {file.name: (file.stat().st_size, checksum_of(file)) for file in tmp_path.iterdir()}
    np.testing.assert_array_equal(read_state(tmp_path)["m/w"], whole)
    state = open_state(tmp_path, {"format_version": 2, "files": written})
    for placement in random_placements(random, whole.shape):
        found = placement.cut(lambda index: state.read("m/w", index))
        np.testing.assert_array_equal(found.numpy(), placement.cut(whole.__getitem__).numpy())


class SumOfParts:
    """Stands for both groups of ranks: the sums are taken by the test."""

    tensor = shards = Group()


@pytest.mark.parametrize("seed", range(20))
def test_the_parts_of_a_matrix_give_the_means_and_take_the_factors_of_the_whole(seed):
    random = np.random.default_rng(seed)
    whole = random.normal(size=random.choice([7, 12, 24], 2)).astype(np.float32)
    factors = [random.normal(size=size).astype(np.float32) for size in whole.shape]
    scaled, means = whole * factors[0][:, None] * factors[1], 0
    for placement in random_placements(random, whole.shape):
        part = Part(placement, SumOfParts)
        means += paddle.concat(part.row_and_column_means(placement.cut(whole.__getitem__))).numpy()
        found = part.scaled(placement.cut(whole.copy().__getitem__), *map(paddle.to_tensor, factors))
        np.testing.assert_allclose(found.numpy(), placement.cut(scaled.__getitem__).numpy(), atol=1e-6)
    np.testing.assert_allclose(means, [*whole.mean(1), *whole.mean(0)], atol=1e-6)


def halves():
    whole = np.arange(8, dtype=np.float32)
    return [{"m/w": (p, p.cut(whole.__getitem__))} for p in (Placement((8,), (4,), 0, start) for start in (0, 4))]


def test_a_part_is_read_without_the_others_and_a_lost_one_is_noticed(tmp_path):
    first, second = sorted(write_on_ranks(tmp_path, halves())[0].result())
    state = open_state(tmp_path, {"format_version": 2, "files": [first, second]})
    (tmp_path / first).unlink()
    assert state.read("m/w", (slice(4, 8),)).tolist() == [4, 5, 6, 7]
    with pytest.raises(InputError, match="lacks a part of m/w"):
        open_state(tmp_path, {"format_version": 2, "files": [second]}).read("m/w", (slice(3, 8),))


def test_a_write_that_fails_on_one_rank_fails_on_all(tmp_path):
    (tmp_path / "optimizer-00002-of-00002.safetensors").mkdir()
    assert [type(rank.exception()) for rank in write_on_ranks(tmp_path, halves())] == [IsADirectoryError] * 2


def test_replicas_share_the_writing_and_a_large_share_takes_several_files(tmp_path, monkeypatch):
    monkeypatch.setattr(tensor_writing, "SHARD_BYTES", 64)
    placement = Placement((8,), (8,))
    values = [placement.cut(np.full(8, rank, np.float32).__getitem__) for rank in range(2)]
    held = [{f"m/{number}": (placement, own) for number in range(8)} for own in values]
    assert len(write_on_ranks(tmp_path, held)[0].result()) == 4
    assert sorted(whole[0] for whole in read_state(tmp_path).values()) == [0] * 4 + [1] * 4


def test_a_transposed_matrix_of_several_tiles_is_put_in_row_order():
    matrix = np.arange(300 * 131).reshape(300, 131)[:, 1:].T
    np.testing.assert_array_equal(in_row_order(matrix), matrix)
    assert in_row_order(matrix).flags.c_contiguous
