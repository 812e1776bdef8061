"""`tokentape verify`."""

import heapq
import logging
from collections import Counter
from typing import TYPE_CHECKING

import numpy as np
from pydantic import Field

from tokentape.app.building import make_reader
from tokentape.app.settings import BuildSettings, EngineSettings
from tokentape.app.store import synced_database
from tokentape.capture_store import queries
from tokentape.capture_store.controls import get_control
from tokentape.cli.options import FilterOptions
from tokentape.cli.output import CommandError, listed, out
from tokentape.cluster.controls import WEIGHT_VERSION
from tokentape.formats.selection import LeftOut
from tokentape.model.names import counted, printable
from tokentape.model.trajectory import Sort
from tokentape.worker.reader import Baselines

if TYPE_CHECKING:
    from tokentape.app.verifying.run import Verification

_TRAJECTORIES_FOR_A_RECORD = 25
_WORST_SHOWN = 5


class VerifyOptions(EngineSettings, BuildSettings):
    upstream_key: str | None = Field(default=None, description="The engine's key.", repr=False)
    limit: int = Field(default=20, ge=1, le=10_000, description="How many records to compare.")
    max_tokens: int = Field(default=16_384, ge=1, description="Pass over longer records.")
    weight_version: str | None = Field(
        default=None,
        description="The weights that the engine has now. By default, those that it names, or "
        "else those that were last announced to the server.",
    )
    tolerance: float | None = Field(
        default=None,
        gt=0,
        allow_inf_nan=False,
        description="How far a logprob may be off. By default it follows from the engine's noise.",
    )


def verify(settings: VerifyOptions, selection: FilterOptions) -> None:
    """Have an engine score the newest records again, and compare their logprobs."""
    # Other commands need no server.
    from tokentape.app.verifying import run
    from tokentape.app.verifying.scorer import ScoringError, scoring

    if len(settings.upstream) != 1:
        raise CommandError("Give one --upstream: the engine that is to score the records.", 2)
    logging.getLogger("tokentape.proxy").setLevel(logging.ERROR)
    filters = selection.to_filters()
    options = run.options_for(filters.model, settings.max_tokens)
    left_out: Counter[LeftOut] = Counter()
    with synced_database(settings) as database:
        reader = make_reader(settings, database)
        reader.prepare_fully(filters)
        with database.reading() as connection:
            most = settings.limit * _TRAJECTORIES_FOR_A_RECORD
            newest = queries.list_trajectories(connection, filters, sort=Sort.NEWEST, limit=most)
            announced = get_control(connection, WEIGHT_VERSION)
        sources = reader.sources(
            [info.id for info in newest], options, Baselines(database, options)
        )
        try:
            with scoring(settings.upstream[0], settings.engine, settings.upstream_key) as scorer:
                result = run.verify(
                    scorer,
                    run.trainable(sources, options, left_out),
                    settings.limit,
                    weight_version=settings.weight_version,
                    announced_version=announced,
                    tolerance=settings.tolerance,
                )
        except ScoringError as error:
            raise CommandError(f"Nothing was verified. {error}", 2) from None
    if left_out:
        out.print(f"Records passed over: {listed(left_out)}.")
    if result is None:
        raise CommandError("Nothing was verified: there is no record to train on.", 2)
    _report(result)


def _report(result: "Verification") -> None:
    noise, version = result.calibration.errors, result.weight_version
    weights = "are not named" if version is None else f"are {printable(version)}"
    out.print(f"The engine's logprobs are {result.calibration.mode}, and its weights {weights}.")
    out.print(f"Its own noise, over {counted(len(noise), 'fresh token')}: {_spread(noise)}.")
    if result.disagrees_with_itself:
        raise CommandError(
            "The engine disagrees with itself, by more than rounding explains: it samples with "
            "other logprobs than it scores. Check that all its workers have the same weights, "
            "and its speculative decoding and quantization. --tolerance compares all the same."
        )
    if result.skipped:
        out.print(f"Tokens passed over: {listed(result.skipped)}.")
    for temperature in result.temperatures:
        out.print(f"Calls that named no temperature were sampled at {temperature}. Pin it.")
    if not result.compared:
        raise CommandError("Nothing was verified: no token could be compared.", 2)
    errors, records = result.errors, counted(len(result.compared), "record")
    out.print(f"Compared {counted(len(errors), 'token')} of {records}: {_spread(errors)}.")
    out.print(
        f"Allowed: {result.tolerance.mean:.1e} as a mean, {result.tolerance.token:.1e} at most."
    )
    out.print("The worst:")
    tokens = (
        (error, at, each.record)
        for each in result.compared
        for error, at in zip(each.errors, each.positions, strict=True)
    )
    for error, at, record in heapq.nlargest(_WORST_SHOWN, tokens, key=lambda token: token[0]):
        place = f"token {at} of {record.id} in {printable(str(record.trajectory_id))}"
        stored = f"id {record.token_ids[at]}, stored {record.logprobs[at]:.4f}"
        out.print(f"  {error:.1e} off: {stored}, {place}")
    if wrong := result.mismatches:
        raise CommandError(
            f"The engine disagrees with {len(wrong)} of {records}. Either it has other weights "
            "now, or the stored ids, settings or logprobs mode are not those of the draw."
        )
    out.print("All agree.", style="green")


def _spread(errors: np.ndarray) -> str:
    return (
        f"mean {errors.mean():.1e}, p99 {np.quantile(errors, 0.99):.1e}, at most {errors.max():.1e}"
    )
