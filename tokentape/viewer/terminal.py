"""Trajectories as terminal text.

Captured text is never markup, has its escape codes spelled out, and stands behind a bar on each of
its lines, so that it cannot pass for a line of ours.
"""

from collections.abc import Sequence

import numpy as np
from rich.cells import cell_len
from rich.text import Text

from tokentape.capture_store.overview import Listed, Problem, Topic
from tokentape.capture_store.records import Built
from tokentape.model import jsonio
from tokentape.model.names import counted, printable
from tokentape.model.record import Record, RecordHead
from tokentape.viewer import problems
from tokentape.viewer.badges import call_badges, progress_of, state_badges
from tokentape.viewer.conversations import Branch, Step
from tokentape.viewer.text import (
    NOTHING,
    duration,
    moment,
    number,
    visible,
    words,
)
from tokentape.viewer.tokens import Parting, Speller, Stretch, stretches

_COLOURS = {
    "system": "magenta",
    "user": "blue",
    "tool": "cyan",
    "tool_result": "cyan",
    "tool_schema": "cyan",
    "assistant": "green",
    "text": "green",
    "reply": "green",
    "reasoning": "bright_magenta",
    "tool_call": "yellow",
}
_HEADINGS = ("ID", "BEGAN (UTC)", "RUN", "GROUP", "REWARD", "CALLS", "RECORDS", "TOKENS", "TRAINED")
_FIRST_NUMBER = _HEADINGS.index("REWARD")
_UNFINISHED = "\N{DOTTED CIRCLE}"
_MOST_LINES, _MOST_CHARACTERS, _MOST_TOKENS = 12, 1000, 200


def listing(rows: Sequence[Listed]) -> Text:
    """One line for each, whatever the width: an id that is cut or folded cannot be copied."""
    table = [[*_HEADINGS, "STATE"], *map(_cells, rows)]
    widths = [max(map(cell_len, column)) for column in zip(*table, strict=True)]
    lines: list[Text] = []
    for *cells, state in table:
        gaps = (" " * (width - cell_len(cell)) for cell, width in zip(cells, widths, strict=False))
        padded = [
            cell + gap if place < _FIRST_NUMBER else gap + cell
            for place, (cell, gap) in enumerate(zip(cells, gaps, strict=True))
        ]
        lines.append(Text("  ".join([*padded, state]), "" if lines else "bold"))
    return Text("\n").join(lines)


def summary(built: Built) -> list[Text]:
    info = built.trajectory
    facts = {
        "began": f"{moment(info.created_at)} UTC",
        "run": info.run,
        "group": info.group,
        "model": ", ".join(info.models),
        "reward": number(info.reward),
        "state": progress_of(info),
        "set aside": info.set_aside,
        "calls": number(info.exchange_count),
    }
    labels = [(name, value) for name, value in facts.items() if value]
    for source, values in (("metrics", info.metrics), ("metadata", info.metadata)):
        labels += [(f"{source}.{name}", jsonio.as_text(value)) for name, value in values.items()]
    lines = [_line(info.id, "bold"), *_labelled(labels + _record_labels(built))]
    if info.has_gap:
        lines.append(_advice(Problem(Topic.GAP)))
    if info.build_error:
        lines += [_advice(Problem(Topic.BUILD)), _line(info.build_error)]
    return lines


def record_list(built: Built) -> list[Text]:
    return _labelled(_record_labels(built))


def conversations(tree: Branch, *, full: bool) -> list[Text]:
    lines = []
    for branch in tree.walk():
        title = f"{branch.number}. {branch.label}"
        if branch.parent and branch.place:
            title += f", after message {branch.place} of conversation {branch.parent.number}"
        lines += [Text(), _line(title, "bold underline")]
        lines += messages(branch, full=full)
    return lines


def messages(branch: Branch, *, full: bool) -> list[Text]:
    return [line for step in branch.steps for line in _message(step, full)]


def tokens(records: Sequence[Record], speller: Speller, *, full: bool) -> list[Text]:
    lines = []
    for place, record in enumerate(records, 1):
        lines += [Text(), _line(f"Record {place}: {record.id}", "bold underline")]
        if record.attribution_failure:
            lines.append(_advice(Problem(Topic.ATTRIBUTION, record.attribution_failure)))
        if parting := speller.parting(record):
            lines += split(parting)
        loss, parts = record.loss_mask, stretches(record)
        if parting and not full:
            # What is trained here is news even where the ids are not.
            known = min([parting.token, *np.flatnonzero(loss)[:1]])
            parts = [part for part in parts if part.end > known]
            if skipped := parts[0].start if parts else len(loss):
                note = f"… 0:{skipped} as in record {parting.sides[0].number}: --full"
                lines.append(Text(note, "dim"))
        lines += spans(record, parts, speller, full=full)
    return lines


def spans(record: Record, parts: Sequence[Stretch], speller: Speller, *, full: bool) -> list[Text]:
    shown = speller.texts(record) or list(map(str, record.token_ids.tolist()))
    lines, loss = [], record.loss_mask
    for part in parts:
        lines += _stretch(record, part, shown, int(loss[part.start : part.end].sum()), full)
    return lines


def split(parting: Parting) -> list[Text]:
    lines = [_advice(Problem(Topic.SPLIT, parting.kind), parting.advice)]
    place = parting.token - parting.start
    for side in parting.sides:
        cells = [f"│{printable(text)}" for text in side.texts or map(str, side.ids)]
        before = (f"  record {side.number:<2} {''.join(cells[:place])}", "dim")
        lines.append(
            Text.assemble(before, (f" [{parting.token}] ", "bold"), "".join(cells[place:]))
        )
    return lines


def _cells(row: Listed) -> list[str]:
    info = row.info
    names = [printable(name or NOTHING) for name in (info.run, info.group)]
    numbers = (info.reward, info.exchange_count, info.record_count, row.tokens, row.loss_tokens)
    state = ", ".join(badge.text for badge in state_badges(info) + call_badges(row))
    return [printable(info.id), moment(info.created_at), *names, *map(number, numbers), state]


def _labelled(labels: list[tuple[str, str]]) -> list[Text]:
    width = max(len(name) for name, _ in labels)
    return [_line(f"  {name:<{width}}  ", "dim") + _line(value) for name, value in labels]


def _record_labels(built: Built) -> list[tuple[str, str]]:
    heads = enumerate(built.records.heads(), 1)
    return [(f"record {place}", _record_facts(record)) for place, record in heads]


def _record_facts(record: RecordHead) -> str:
    facts = [f"{record.loss_token_count:,} of {counted(record.token_count, 'token')} trained"]
    if split := record.split_reason:
        facts.append(f"split at {split.token:,}: {words(split.kind)}")
    return ", ".join([*facts, words(record.purpose)] if record.purpose else facts)


def _message(step: Step, full: bool) -> list[Text]:
    exchange, colour = step.exchange, _COLOURS.get(step.role, "")
    heading = _line(step.heading, f"bold {colour}")
    if step.node.is_sampled:
        heading += _line(
            f"  {duration(exchange.ended_at - exchange.started_at)}  {exchange.id}", "dim"
        )
    elif step.node.reply:
        heading += _line(f"  {step.node.reply.exchange.id}", "dim")
    if step.origin:
        heading += _line(f"  {step.origin}", "yellow" if step.node.is_edit else "dim")
    if step.turn_reward is not None:
        heading += _line(f"  turn reward {number(step.turn_reward)}", "bold")
    if step.has_failed:
        heading += _line(f"  {step.outcome}", "red")
    elif step.node.is_sampled and (problem := step.node.sample.generation.evidence_problem):
        heading += _line(f"  {words(problem)}", "yellow")
    parts = [
        ("reasoning", step.reasoning, _COLOURS["reasoning"]),
        ("", step.text.strip("\n"), colour),
    ]
    parts += [
        (f"tool call {c.name}", c.arguments or " ", _COLOURS["tool_call"]) for c in step.tool_calls
    ]
    parts.append(("", step.failure, "red"))
    lines = [heading]
    for label, text, style in parts:
        if text:
            lines += [_line(f"  {label}", style)] if label else []
            lines += _quoted(text.strip("\n"), "    " if label else "  ", style, full)
    return lines


def _quoted(text: str, indent: str, style: str, full: bool) -> list[Text]:
    shown = text if full else "\n".join(text[:_MOST_CHARACTERS].split("\n")[:_MOST_LINES])
    lines = [Text.assemble((f"{indent}│ ", style), line) for line in visible(shown).split("\n")]
    if rest := len(text) - len(shown):
        lines.append(Text(f"{indent}… {counted(rest, 'more character')}: --full", "dim"))
    return lines


def _stretch(
    record: Record, stretch: Stretch, shown: list[str], trained: int, full: bool
) -> list[Text]:
    colour = _COLOURS.get(stretch.kind, "")
    heading = _line(words(stretch.kind), f"bold {colour}" if colour else "dim")
    heading += _line(f"  {stretch.start}:{stretch.end}", "dim")
    if trained:
        heading += _line(f"  {trained:,} trained", "bold")
    logprobs = record.logprobs[stretch.start : stretch.end]
    if (known := logprobs[~np.isnan(logprobs)]).size:
        heading += _line(f"  mean logprob {known.mean():.3f}", "dim")
    end = stretch.end if full else min(stretch.end, stretch.start + _MOST_TOKENS)
    body = Text("  ")
    for text in shown[stretch.start : end]:
        body.append("│", "dim").append(printable(text) or _UNFINISHED, colour)
    if end < stretch.end:
        body.append(f" … {counted(stretch.end - end, 'more token')}: --full", "dim")
    return [heading, body]


def _advice(problem: Problem, own: str = "") -> Text:
    return _line(f"{problems.title(problem)}. {own or problems.advice(problem)}", "yellow")


def _line(text: str, style: str = "") -> Text:
    return Text.assemble((printable(text), style))
