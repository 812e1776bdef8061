"""From a trajectory's exchanges to its records."""

from collections.abc import Iterable

from tokentape.model.exchange import Exchange
from tokentape.model.record import Record
from tokentape.tokenization.histories import arrange, exact_turns
from tokentape.tokenization.purposes import REPLACED_RETRY, replaced_turns
from tokentape.tokenization.sampled import record_from_ids
from tokentape.tokenization.splits import split_reasons


def build_records(exchanges: Iterable[Exchange]) -> list[Record]:
    turns = exact_turns(exchanges)
    histories = arrange(turns)
    replaced = replaced_turns(turns)
    records = []
    for history, reason in zip(histories, split_reasons(turns, histories), strict=True):
        record = record_from_ids(history)
        record.split_reason = reason
        if history.turns[-1] in replaced:
            record.purpose = record.purpose or REPLACED_RETRY
        record.attribution_failure = "no_tokenizer"
        records.append(record)
    return records
