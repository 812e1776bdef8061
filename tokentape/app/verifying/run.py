"""Choosing the records to verify, and what came of it."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

import numpy as np

from tokentape.app.verifying.comparison import Tolerance, errors_of, is_comparable, is_noise
from tokentape.app.verifying.scorer import Calibration, Scorer
from tokentape.engines.base import version_name, version_names
from tokentape.engines.token_calls import Score
from tokentape.formats.registry import Format, FormatOptions
from tokentape.formats.selection import Include, LeftOut, TrajectoryData, select
from tokentape.model.exchange import Logprobs
from tokentape.model.record import Record, RecordGeneration

_CALIBRATING_PROMPTS = 4
_TOP = 20
_USUAL_TEMPERATURES = np.arange(0.1, 1, 0.05).round(2).tolist()
_LEAST_SLACK = 0.02


class Compared(NamedTuple):
    record: Record
    positions: list[int]
    errors: Logprobs


@dataclass(slots=True)
class Verification:
    calibration: Calibration
    tolerance: Tolerance
    weight_version: str | None
    disagrees_with_itself: bool
    """If the engine does, and no tolerance was given, nothing is compared."""
    compared: list[Compared] = field(default_factory=list)
    skipped: Counter[str] = field(default_factory=Counter)
    """Trained tokens, by reason."""
    temperatures: set[float] = field(default_factory=set)
    """Those that no call named, and that the engine must have filled in."""

    @property
    def errors(self) -> Logprobs:
        return np.concatenate([each.errors for each in self.compared])

    @property
    def mismatches(self) -> list[Compared]:
        """If short records agree one by one and not together, all of them are in doubt."""
        found = [each for each in self.compared if not self.tolerance.allows(each.errors)]
        return found or ([] if self.tolerance.allows(self.errors) else self.compared)


def options_for(model: str | None, max_tokens: int) -> FormatOptions:
    """Any RL format would do: these are the records that a trainer could be given."""
    kinds = frozenset({Include.SIDE_CALLS, Include.RETRIES})
    return FormatOptions(Format.VERL, model, max_tokens, kinds)


def trainable(
    sources: Iterable[TrajectoryData | None], options: FormatOptions, left_out: Counter[LeftOut]
) -> Iterator[Record]:
    for source in filter(None, sources):
        yield from select(source, options.wanted, left_out)


def verify(
    scorer: Scorer,
    records: Iterator[Record],
    count: int,
    *,
    weight_version: str | None,
    announced_version: str | None,
    tolerance: float | None,
) -> Verification | None:
    """Compare up to `count` records. Return None if there is none at all.

    The weights are those of `weight_version`, or those that the engine names, or else those that
    were announced to the server.
    """
    if not (first := list(islice(records, _CALIBRATING_PROMPTS))):
        return None
    model = first[0].model
    prompts = [r.token_ids[: r.generations[0].start] for r in first if r.model == model]
    calibration = scorer.calibrate(model, prompts)
    version = version_name(weight_version or calibration.weight_version or announced_version)
    allowed = Tolerance(tolerance, tolerance) if tolerance else Tolerance.above(calibration.errors)
    is_unsound = not (tolerance or is_noise(calibration.errors))
    result = Verification(calibration, allowed, version, is_unsound)
    if is_unsound:
        return result
    for part in (first, records):
        for record in part:
            if len(result.compared) == count:
                return result
            _compare(scorer, record, result)
    return result


def _compare(scorer: Scorer, record: Record, result: Verification) -> None:
    chosen: list[tuple[RecordGeneration, float | None]] = []
    for generation in (g for g in record.generations if g.trained):
        mode, sampling = generation.logprobs_mode, generation.sampling
        mode = result.calibration.mode if mode == "unknown" else mode
        if set(version_names(generation.weight_versions)) != {result.weight_version}:
            result.skipped["other_weight_version"] += generation.end - generation.start
        elif not is_comparable(scorer.engine, sampling, mode):
            result.skipped["processed_logprobs"] += generation.end - generation.start
        else:
            # A greedy draw is scored without a temperature.
            temperature = sampling.get("temperature") if mode == "processed" else 1
            chosen.append((generation, 1 if temperature == 0 else temperature))
    if not chosen:
        return
    start, ids = chosen[0][0].start, record.token_ids[: chosen[-1][0].end]
    needs_top = any(temperature != 1 for _, temperature in chosen)
    scores = scorer.score(record.model, ids, start, _TOP * needs_top)
    positions, errors = [], []
    for generation, temperature in chosen:
        own = scores[generation.start - start : generation.end - start]
        found = _errors(
            record.logprobs[generation.start : generation.end], own, temperature, result
        )
        is_clear = ~np.isnan(found)
        result.skipped.update(["temperature"] * int((~is_clear).sum()))
        positions += (generation.start + np.flatnonzero(is_clear)).tolist()
        errors += found[is_clear].tolist()
    if positions:
        result.compared.append(Compared(record, positions, np.array(errors)))


def _errors(
    stored: Logprobs, scores: list[Score], temperature: float | None, result: Verification
) -> Logprobs:
    """A call that names no temperature gets the model's own, which no engine reports."""
    slack = max(result.tolerance.token, _LEAST_SLACK)
    errors = errors_of(stored, scores, temperature or 1, slack)
    if temperature is None and not result.tolerance.allows(errors):
        for guess in sorted(result.temperatures) or _USUAL_TEMPERATURES:
            other = errors_of(stored, scores, guess, slack)
            clear = other[~np.isnan(other)]
            if 2 * len(clear) > len(other) and result.tolerance.allows(clear):
                result.temperatures.add(guess)
                return other
    return errors
