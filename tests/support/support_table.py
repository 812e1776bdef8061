"""Runs the checks behind the support table in docs/attribution.md, and writes it anew."""

import re

from tests.support import ROOT, native_encoders
from tests.support.conversations import CONVERSATIONS
from tests.support.generated import survey
from tests.support.judge import judge
from tests.support.parity import ARGUMENTS, parity
from tests.support.rollouts import TEXT, WITH_TOOLS, rollout
from tests.support.vocabularies import FAMILIES, chat_model, trl_templates
from tokentape.tokenization.records import build_records
from tokentape.tokenization.templates.catalog import Tokenizers

PAGE = ROOT / "docs" / "attribution.md"
UNVERIFIED = ("Larger and MoE Qwen3, Qwen3.5 and Qwen3.6", "OpenPipe/Qwen3-14B-Instruct")


def table(*rows):
    head, *body = ("| " + " | ".join(row) + " |" for row in rows)
    return "\n".join([head, "|---" * len(rows[0]) + "|", *body])


def family_row(family):
    def records(messages, history=None):
        return build_records(rollout(family, messages, history), Tokenizers(chat_model(family)))

    checks = [all(r.content_attribution_complete for r in records(m)) for m in (TEXT, WITH_TOOLS)]
    checks.append(all(len(records(messages, {})) == 1 for messages in (TEXT, WITH_TOOLS)))
    compared = ["not compared"] * 2
    if family in ARGUMENTS:
        found, count = parity(family), len(CONVERSATIONS)
        compared = [
            f"{count - len(found.other_ids)} of {count}",
            f"{found.agreement:.2%} of {found.tokens:,} tokens",
        ]
    return [family, *("passes" if passed else "FAILS" for passed in checks), *compared]


def encoder_row(encoder):
    count = len(native_encoders.REQUESTS)
    return [encoder, f"{count - len(native_encoders.failures(encoder))} of {count}"]


def template_rows():
    verdicts = {path.stem: judge(path) for path in trl_templates()}
    groups = {
        "Proved on every conversation that they accept": lambda v: not (v.refused or v.wrong),
        "Refused on some": lambda v: v.refused and not v.wrong,
        "Mislabelled": lambda v: v.wrong,
    }
    for title, holds in groups.items():
        names = [name for name, verdict in verdicts.items() if holds(verdict)]
        yield [title, str(len(names)), ", ".join(names)]


def survey_tables(found):
    def counts(title, verdicts):
        tests = (lambda v: v.proved and not (v.refused or v.wrong), lambda v: v.wrong)
        attributed, wrong = (sum(bool(holds(v)) for v in verdicts) for holds in tests)
        records = sum(len(v.proved) + len(v.refused) for v in verdicts)
        return [title, *(f"{n:,}" for n in (len(verdicts), attributed, wrong, records))]

    def reasons(verdict):
        failures = sorted({f"`{line.rpartition(' ')[2]}`" for line in verdict.refused})
        total = len(verdict.proved) + len(verdict.refused)
        return [f"{len(verdict.refused)} of {total}", ", ".join(failures)]

    head = ["Generated agents", "Templates", "Every record attributed", "Mislabelled", "Records"]
    rows = [
        counts(title, [verdict for verdict, has_tools in found.values() if has_tools is wanted])
        for title, wanted in (("With tools", True), ("Without tools", False))
    ]
    refused = [[name, *reasons(v)] for name, (v, _) in found.items() if v.refused]
    tables = [table(head, *rows)]
    return tables + [table(["Template", "Records refused", "Why"], *refused)] * bool(refused)


def main():
    checks = ["Text", "Tools", "History kept", "Ids equal `renderers`", "`CONTENT` agrees"]
    unverified = ([name, *["unverified"] * len(checks)] for name in UNVERIFIED)
    tables = [
        table(["Vocabulary and template", *checks], *map(family_row, FAMILIES), *unverified),
        table(
            ["vLLM's own encoder", "Prompts attributed"],
            *map(encoder_row, native_encoders.VOCABULARIES),
        ),
        table(["TRL's templates", "Count", "Names"], *template_rows()),
        *survey_tables(survey()),
    ]
    text = "\n\n".join(tables)
    place = re.compile(r"(?<=<!-- support table -->\n).*?(?=<!-- end -->)", re.DOTALL)
    PAGE.write_text(place.sub(lambda _: f"\n{text}\n\n", PAGE.read_text()))
    print(text)


if __name__ == "__main__":
    main()
