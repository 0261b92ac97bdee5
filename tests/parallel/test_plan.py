"""The shard plan and the arithmetic under it, for all small cases and without any process."""

from itertools import product

import pytest
import torch

from samestep.dividing import Division, chunk_range, divide_rows, owners, places_of, round_of, worker_range
from samestep.parallel.plan import Axes, Entry, ShardPlan

CPU = torch.device("cpu")
WORKERS = range(1, 7)
SHAPES = [(), (1,), (5,), (2, 3), (3, 20000), (7, 4096), (1031, 16), (40000,), (9, 3, 1000)]


def assert_tiles(ranges, length):
    assert sorted(row for rows in ranges for row in rows) == list(range(length))


def test_worker_ranges_are_those_of_tensor_split():
    for items, workers in product(range(40), range(1, 10)):
        expected = [part.tolist() for part in torch.arange(items).tensor_split(workers)]
        assert [list(worker_range(items, rank, workers)) for rank in range(workers)] == expected


def test_chunk_ranges_are_those_of_chunk():
    for rows, chunks in product(range(40), range(1, 10)):
        expected = [part.tolist() for part in torch.arange(rows).chunk(chunks)]
        expected += [[]] * (chunks - len(expected))
        assert [list(chunk_range(rows, position, chunks)) for position in range(chunks)] == expected


def heaviest(costs, ranks, workers):
    return max(sum(cost for cost, at in zip(costs, ranks, strict=True) if at == rank) for rank in range(workers))


def test_owners_come_within_four_thirds_of_the_best_division():
    """Graham's bound for giving out the longest job first."""
    for workers, count in product((1, 2, 3), range(6)):
        best = {}
        for costs in product((0, 2, 3, 7), repeat=count):
            if (key := tuple(sorted(costs))) not in best:
                best[key] = min(heaviest(key, ranks, workers) for ranks in product(range(workers), repeat=count))
            ranks = owners(costs, workers)
            assert len(ranks) == count and set(ranks) <= set(range(workers))
            assert heaviest(costs, ranks, workers) <= 4 / 3 * best[key]


def test_rows_are_divided_whole_at_multiples_of_the_unit_and_evenly():
    single = list(product((0, 1, 4, 7), (1, 2, 3, 8), (0.0, 1.0, 5.0)))
    for jobs, workers in product(product(single, repeat=2), (1, 2, 3, 5)):
        loads, dearest = [0.0] * workers, 0.0
        for (rows, unit, cost), ranges in zip(jobs, divide_rows(jobs, workers), strict=True):
            assert_tiles(ranges, rows)
            assert all(each.start % unit == 0 for each in ranges if each)
            loads = [load + cost * len(each) / max(rows, 1) for load, each in zip(loads, ranges, strict=True)]
            dearest = max(dearest, cost * min(unit, rows) / max(rows, 1))
        assert max(loads) - min(loads) <= dearest + 1e-9


def test_micro_batches_are_dealt_as_cards_or_in_runs():
    for counts in (counts for workers in range(1, 5) for counts in product(range(4), repeat=workers)):
        ranks = range(len(counts))
        assert [place for rank in ranks for place in places_of(counts, rank, False)] == list(range(sum(counts)))
        hands, deck = [[] for _ in ranks], list(range(sum(counts)))
        for number in range(5):
            players = [rank for rank in ranks if len(hands[rank]) < counts[rank]]
            assert round_of(counts, number) == (tuple(int(rank in players) for rank in ranks), sum(map(len, hands)))
            for rank in players:
                hands[rank].append(deck.pop(0))
        assert [places_of(counts, rank, True) for rank in ranks] == hands
        assert [len(places_of(counts, rank, False)) for rank in ranks] == list(counts)


def planned(shapes, workers, *, replicas=1, cut_weights=False, dtypes=(torch.float32,), **options):
    entries = [Entry(str(n), shape, dtypes[n % len(dtypes)], CPU) for n, shape in enumerate(shapes)]
    return ShardPlan(Axes(replicas, workers), **options).with_parameters(entries, cut_weights=cut_weights)


def by_size(plan, indices, unit=1):
    return {index: Division(unit, plan.entries[index].elements) for index in indices}


@pytest.mark.parametrize("workers", WORKERS)
def test_without_owners_every_worker_holds_everything(workers):
    plan = planned(SHAPES, workers)
    for (index, shape), rank in product(enumerate(SHAPES), range(workers)):
        assert plan.state_rows(index, rank) == plan.weight_rows(index, rank) == range(shape[0] if shape else 1)
        assert plan.entries[index].elements == torch.Size(shape).numel()


@pytest.mark.parametrize(("workers", "replicas"), list(product(WORKERS, (1, 2, 3))))
def test_cut_weights_are_torchs_chunks_in_each_replica(workers, replicas):
    plan = planned(SHAPES[1:], workers, replicas=replicas, cut_weights=True)
    for (index, shape), rank in product(enumerate(SHAPES[1:]), range(workers * replicas)):
        chunks = [*torch.arange(shape[0]).chunk(workers), *[torch.arange(0)] * workers]
        assert plan.weight_rows(index, rank) == plan.state_rows(index, rank)
        assert list(plan.weight_rows(index, rank)) == chunks[rank % workers].tolist()


def test_every_row_gets_one_owner_and_weights_stay_whole():
    for shapes, workers, unit in product(product(SHAPES, repeat=2), WORKERS, (1, 512)):
        plan = planned(shapes, workers)
        plan = plan.with_owners(by_size(plan, range(2), unit))
        for index, entry in enumerate(plan.entries):
            owned = sorted(filter(None, (plan.state_rows(index, rank) for rank in range(workers))), key=lambda r: r[0])
            assert [0, *(rows.stop for rows in owned)] == [*(rows.start for rows in owned), entry.rows]
            assert all(rows.start % unit == 0 for rows in owned)
            assert all(plan.weight_rows(index, rank) == range(entry.rows) for rank in range(workers))


@pytest.mark.parametrize("workers", [2, 3, 8, 64])
def test_a_transformers_state_is_shared_evenly(workers):
    shapes = [(50257, 768), *[(2304, 768), (2304,), (768, 768), (768,), (3072, 768), (768, 3072), (768,)] * 12]
    plan = planned(shapes, workers)
    plan = plan.with_owners(by_size(plan, range(len(shapes))))
    held = [
        sum(len(plan.state_rows(index, rank)) * entry.row_length for index, entry in enumerate(plan.entries))
        for rank in range(workers)
    ]
    assert max(held) <= 1.01 * sum(held) / workers


@pytest.mark.parametrize("workers", WORKERS)
def test_a_changed_plan_keeps_earlier_decisions_and_leaves_the_old_one_alone(workers):
    bare = planned(SHAPES, workers)
    first = bare.with_owners(by_size(bare, range(5)))
    second = first.with_parameters(bare.entries, cut_weights=False)
    second = second.with_owners(by_size(second, range(5, len(second.entries))))
    assert second.entries[:5] == first.entries[:5]
    assert bare == planned(SHAPES, workers)
    assert first == bare.with_owners(by_size(bare, range(5)))


@pytest.mark.parametrize(("accum_dtype", "limit"), list(product((None, torch.float64), (None, 1, 100, 200_000))))
def test_buckets_hold_each_gradient_once_and_only_those_of_one_kind(accum_dtype, limit):
    dtypes = (torch.float32, torch.bfloat16, torch.float32, torch.complex64)
    plan = planned(SHAPES, 3, dtypes=dtypes, accum_dtype=accum_dtype, bucket_bytes=limit)
    plan = plan.with_owners(by_size(plan, range(3, 9)))
    sums = [each.dtype if each.dtype.is_complex else accum_dtype or each.dtype for each in plan.entries]
    assert [plan.gradient_dtype(index) for index in range(len(SHAPES))] == sums
    for chosen in product((False, True), repeat=len(SHAPES)):
        indices = [index for index, is_chosen in enumerate(chosen) if is_chosen]
        buckets = plan.buckets(indices)
        assert sorted(index for bucket in buckets for index in bucket) == indices
        assert buckets == plan.buckets(reversed(indices)) == sorted(buckets, key=min, reverse=True)
        for bucket in buckets:
            assert len({(sums[index], plan.entries[index].owned is None) for index in bucket}) == 1
            size = sum(plan.entries[index].elements * sums[index].itemsize for index in bucket)
            assert len(bucket) == 1 or size <= (limit or 2**21)


@pytest.mark.parametrize(("tensors", "buckets"), [(8, 1), (128, 8), (2048, 32), (12800, 64)])
def test_a_bucket_is_a_thirty_second_of_the_gradients_between_2_and_25_mib(tensors, buckets):
    assert len(planned([(2**15,)] * tensors, 4).buckets(range(tensors))) == buckets
