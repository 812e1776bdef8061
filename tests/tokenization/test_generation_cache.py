import numpy as np

from tokentape.preserve.finder import GenerationCache, KeptGeneration


def generation(key, tokens=1000):
    ids = np.zeros(tokens, np.int32)
    return KeptGeneration(
        "ex", "t", [key], ids, ids[:1], "", is_finished=True, earlier_reasoning=()
    )


def kept(cache):
    return [key for key in range(5) if cache.find(key, None)]


def test_the_least_recently_used_generation_goes_first():
    cache = GenerationCache(3 * generation(0).size)
    for key in range(3):
        cache.add(generation(key))
    cache.find(0, None)

    cache.add(generation(3))

    assert kept(cache) == [0, 2, 3]


def test_an_oversize_generation_is_not_kept_and_evicts_no_other():
    cache = GenerationCache(2 * generation(0).size)

    cache.add(generation(0))
    cache.add(generation(1, tokens=10_000))

    assert kept(cache) == [0]


def test_an_eviction_does_not_make_a_rival_look_like_the_only_generation():
    cache = GenerationCache(2 * generation(0).size)

    for key in (0, 0, 1):
        cache.add(generation(key))

    assert kept(cache) == [1]
