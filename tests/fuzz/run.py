"""Runs Atheris on each target in turn: python -m tests.fuzz.run [SECONDS [TARGET]]"""

import logging
import random
import subprocess
import sys
import tempfile
from pathlib import Path

TARGETS = ("sse_parser", "assemblers", "journal_reader")


def fuzz(name, seconds, corpus):
    import atheris

    with atheris.instrument_imports(include=["tokentape"]):
        from tests.fuzz import targets

    def mutate(data, limit, seed):
        rng = random.Random(seed)
        if name == "assemblers" and rng.random() < 0.8:
            return targets.mutate(data, rng)[:limit]
        return atheris.Mutate(data, limit)

    logging.disable()
    target = getattr(targets, name)
    for number, sample in enumerate(targets.SAMPLES[target]):
        Path(corpus, str(number)).write_bytes(sample)
    options = [f"-max_total_time={seconds}", "-timeout=30", "-print_final_stats=1"]
    atheris.Setup([name, *options, corpus], target, custom_mutator=mutate)
    atheris.Fuzz()


def main(seconds="120", name=None, corpus=None):
    if corpus:
        fuzz(name, seconds, corpus)
    # libFuzzer ends its process, so each target gets its own.
    for chosen in [name] if name else TARGETS:
        with tempfile.TemporaryDirectory() as folder:
            if status := subprocess.call(
                [sys.executable, "-m", __spec__.name, seconds, chosen, folder]
            ):
                sys.exit(status)


if __name__ == "__main__":
    main(*sys.argv[1:])
