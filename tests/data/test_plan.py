import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from samestep.data.plan import cut_global, cut_per_worker
from samestep.data.seeds import origin, seed_at

SIZES = st.integers(1, 70)
WORKERS = st.integers(1, 9)


@given(SIZES, st.none() | SIZES, WORKERS)
def test_every_sample_is_in_one_micro_batch_in_order_and_workers_are_even(samples, micro, workers):
    plan = cut_global(samples, micro, workers)
    assert [i for cuts in plan for cut in cuts for i in range(cut.start, cut.stop)] == list(range(samples))
    counts = [len(cuts) for cuts in plan]
    assert len(counts) == workers
    assert counts[0] == max(counts) <= min(counts) + 1
    assert all(0 < cut.stop - cut.start <= (micro or samples) for cuts in plan for cut in cuts)


@given(SIZES, SIZES, WORKERS)
def test_micro_batches_do_not_depend_on_the_number_of_workers(samples, micro, workers):
    assert [cut for cuts in cut_global(samples, micro, workers) for cut in cuts] == cut_global(samples, micro, 1)[0]


@given(st.lists(SIZES, min_size=1, max_size=4), st.none() | SIZES)
def test_per_worker_batches_stay_with_their_worker(parts, micro):
    plan = cut_per_worker(parts, micro, 4)
    assert [sum(cut.stop - cut.start for cut in cuts) for cuts in plan] == parts + [0] * (4 - len(parts))
    assert all(cut.part == rank for rank, cuts in enumerate(plan) for cut in cuts)


def test_four_million_places_have_different_seeds_in_their_low_32_bits():
    steps, passes, places = np.ix_(*(np.arange(count, dtype=np.uint64) for count in (32_768, 2, 64)))
    seeds = np.sort((seed_at(origin(0, "micro-batch"), steps, passes, places) % 2**32).ravel())
    assert np.all(seeds[1:] != seeds[:-1])
