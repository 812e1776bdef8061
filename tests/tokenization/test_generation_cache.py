import numpy as np

from tokentape.preserve.finder import GenerationCache, KeptGeneration


def generation(key, tokens=1000):
    ids = np.zeros(tokens, np.int32)
    return KeptGeneration(
        "ex", "t", [key], ids, ids[:1], "", is_finished=True, earlier_reasoning=b""
    )


SIZE = generation(0).size + generation(0).prompt.nbytes


def kept(cache):
    return [key for key in range(5) if cache.find(key, None)]


def test_the_least_recently_used_generation_goes_first():
    cache = GenerationCache(3 * SIZE)
    for key in range(3):
        cache.add(generation(key))
    cache.find(0, None)

    cache.add(generation(3))

    assert kept(cache) == [0, 2, 3]


def test_an_oversize_generation_is_not_kept_and_evicts_no_other():
    cache = GenerationCache(2 * SIZE)

    cache.add(generation(0))
    cache.add(generation(1, tokens=10_000))

    assert kept(cache) == [0]


def test_an_eviction_does_not_make_a_rival_look_like_the_only_generation():
    cache = GenerationCache(2 * SIZE)

    for key in (0, 0, 1):
        cache.add(generation(key))

    assert kept(cache) == [1]


def test_a_rollout_holds_one_prompt_and_a_branch_keeps_its_own():
    cache, turns = GenerationCache(1 << 30), [generation(n, 10_000 * (n + 1)) for n in range(100)]
    branch = generation(100, 2_000_000)
    branch.prompt[5] = 1

    for after, turn in zip([None, *turns], [*turns, branch], strict=True):
        cache.add(turn, after)

    assert cache.currsize < 1.1 * (turns[-1].prompt.nbytes + branch.prompt.nbytes)
    assert all(np.shares_memory(turn.prompt, turns[-1].prompt) for turn in turns)
    assert [len(turn.prompt) for turn in turns] == list(range(10_000, 1_000_001, 10_000))
    assert (turns[-1].prompt.sum(), branch.prompt.sum()) == (0, 1)
