"""Every chat template that TRL ships."""

import pytest

from tests.support.judge import judge
from tests.support.vocabularies import trl_templates

SHARES = 4


def test_at_least_a_hundred_templates_must_be_proved():
    assert len(trl_templates()) >= 100


@pytest.mark.parametrize("share", range(SHARES))
def test_templates_are_proved_and_none_is_mislabelled(share):
    verdicts = {path.stem: judge(path) for path in trl_templates()[share::SHARES]}

    assert {name: v.wrong for name, v in verdicts.items() if v.wrong} == {}
    assert {n: v.refused for n, v in verdicts.items() if v.refused} == {}
    assert min(len(verdict.proved) for verdict in verdicts.values()) >= 10
