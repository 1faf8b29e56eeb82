from hypothesis import given, settings
from hypothesis import strategies as st

from rota_runtime.probe.allocator import EMPTY_CACHE, MIB, CachingAllocator, Event
from rota_runtime.probe.estimate import CONTEXT_MIB, Recording, estimate


def replayed(*events):
    allocator = CachingAllocator()
    allocator.replay(events)
    return allocator


def test_segments_come_in_three_sizes():
    assert [replayed(Event(0, size)).reserved // MIB for size in (1, MIB, MIB + 1, 11 * MIB)] == [2, 2, 20, 12]


def test_neighbours_merge_within_a_segment_but_not_across_two():
    halves = Event(0, 50 * MIB), Event(1, 50 * MIB), Event(0), Event(1), Event(2, 100 * MIB)
    assert replayed(*halves).reserved == 200 * MIB
    assert replayed(Event(9, 100 * MIB), Event(9), *halves).reserved == 100 * MIB


def test_a_remainder_of_a_mebibyte_stays_with_its_block():
    assert replayed(Event(0, 11 * MIB)).allocated == 12 * MIB


def test_later_steps_reuse_what_the_last_one_left():
    state, old_batch, new_batch = Event(0, 100 * MIB), Event(1, 50 * MIB), Event(2, 50 * MIB)
    recording = Recording([old_batch, state, new_batch, Event(1)], 1, 0, False, False)
    assert estimate(recording)["peakMiB"] == 200
    assert estimate(recording)["reserveMiB"] == 200 * 1.05 + 100 + CONTEXT_MIB  # room for the largest request once more


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.lists(st.integers(1, 2 * MIB) | st.integers(1, 64 * MIB), min_size=1), st.randoms(use_true_random=False))
def test_every_byte_is_accounted_for(sizes, random):
    allocator, live = CachingAllocator(), {}
    for key, size in enumerate(sizes):
        allocator.replay([Event(key, size)])
        live[key] = size
        assert sum(live.values()) <= allocator.allocated <= allocator.reserved
        for freed in random.sample(sorted(live), random.randint(0, len(live) // 2)):
            allocator.replay([Event(freed)])
            del live[freed]
    allocator.replay([*map(Event, live), EMPTY_CACHE])
    assert allocator.allocated == allocator.reserved == 0
