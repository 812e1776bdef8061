import numpy as np

from tokentape.preserve.cache import Draw, DrawCache


def draw(key, tokens=1000):
    ids = np.zeros(tokens, np.int32)
    return Draw("ex", "t", [key], ids, ids[:1], "", is_finished=True, earlier_thoughts=())


def kept(cache):
    return [key for key in range(5) if cache.offering(key, None)]


def test_the_least_recently_used_draw_goes_first():
    cache = DrawCache(3 * draw(0).size)
    for key in range(3):
        cache.add(draw(key))
    cache.offering(0, None)

    cache.add(draw(3))

    assert kept(cache) == [0, 2, 3]


def test_an_oversize_draw_is_not_kept_and_evicts_no_other():
    cache = DrawCache(2 * draw(0).size)

    cache.add(draw(0))
    cache.add(draw(1, tokens=10_000))

    assert kept(cache) == [0]


def test_an_eviction_does_not_make_a_rival_look_like_the_only_draw():
    cache = DrawCache(2 * draw(0).size)

    for key in (0, 0, 1):
        cache.add(draw(key))

    assert kept(cache) == [1]
