"""How the worker comes by a tokenizer."""

import shutil

import pytest

from tests.support import toy, toy_tokenizer
from tests.support.draws import A
from tests.support.servers import run
from tests.support.toy_tokenizer import a
from tests.support.upstream import Upstream
from tokentape.app.building import make_reader, make_tokenizers
from tokentape.app.settings import BuildSettings
from tokentape.capture_store.ingest.ingester import Ingester
from tokentape.model.capture import Capture
from tokentape.model.exchange import EvidenceProblem
from tokentape.tokenization.failures import AttributionError
from tokentape.worker.requeuer import Requeuer


@pytest.fixture
def folder(tmp_path):
    return str(toy_tokenizer.save(tmp_path / "toy"))


def answer_with_a(seen, reply):
    whole = toy.completion(seen.json, {"content": "xy"})
    whole["prompt_token_ids"], whole["choices"][0]["token_ids"] = A
    whole["usage"] = {"prompt_tokens": 3, "completion_tokens": 3}
    reply.send(whole)


def test_the_model_card_names_the_tokenizer_and_a_lora_leads_to_its_base(start_tape, folder):
    with Upstream(answer=answer_with_a, base_model=folder) as upstream:
        upstream.adapters = [{"id": "lora", "root": "/adapters/lora", "parent": "policy"}]
        tape = start_tape(upstream=upstream.url)

        replies = [tape.chat([toy.user("q")], model=model) for model in ("policy", "lora")]

        assert [tape.records(r)[0]["attribution_failure"] for r in replies] == [None, None]


def test_an_option_for_one_model_wins_over_that_for_all_and_over_the_card(folder, tmp_path):
    other = toy_tokenizer.save(tmp_path / "other", template="{{ 1 }}")
    tokenizers = make_tokenizers(BuildSettings(tokenizer=[folder, f"judge={other}"]))

    policy, judge = (tokenizers.find(model, "/card") for model in ("policy", "judge"))

    assert policy.templates["default"].strip() == toy_tokenizer.TEMPLATE
    assert judge.templates["default"] == "{{ 1 }}"
    assert tokenizers.find("judge:adapter", "/card") is judge


@pytest.mark.parametrize(("card", "cause"), [(None, "does not say"), ("/gone", "no folder /gone")])
def test_the_error_names_the_cause_and_what_to_pass(card, cause):
    with pytest.raises(AttributionError, match=f"{cause}.*--tokenizer"):
        make_tokenizers(BuildSettings()).find("policy", card)


def test_records_are_completed_once_the_folder_is_there(database, folder, tmp_path):
    no_ids = {"token_ids": None, "evidence_problem": EvidenceProblem.TOKEN_IDS_MISSING}
    late = {"base_model": str(tmp_path / "late")}
    calls = [a(**late), a(trajectory_id="hosted", generation=no_ids, **late)]
    Ingester(database).ingest([Capture(call) for call in calls])
    reader = make_reader(BuildSettings(), database)
    completion = Requeuer(database, make_tokenizers(BuildSettings()))
    (before,), without_ids = reader.read("t").records, reader.read("hosted").records
    completion.requeue()

    shutil.copytree(folder, tmp_path / "copying")
    (tmp_path / "copying").rename(tmp_path / "late")
    completion.requeue()

    (after,), (rendered,) = reader.read("t").records, reader.read("hosted").records
    assert (before.attribution_failure, len(without_ids)) == ("no_tokenizer", 0)
    assert after.content_attribution_complete
    assert after.revision > before.revision
    assert before.token_ids.tolist() == rendered.token_ids.tolist() == A[0] + A[1]


def test_a_worker_keeps_completing_what_a_server_without_the_tokenizer_builds(database, folder):
    server, settings = make_reader(BuildSettings(), database), BuildSettings(tokenizer=[folder])
    worker = make_reader(settings, database)
    completion = Requeuer(database, make_tokenizers(settings))

    for name in ("first", "second"):
        Ingester(database).ingest([Capture(a(trajectory_id=name))])
        assert server.read(name).records[0].attribution_failure == "no_tokenizer"
        completion.requeue()
        assert worker.read(name).records[0].content_attribution_complete


def test_a_worker_that_is_given_the_tokenizer_completes_the_records(start_tape, folder, tmp_path):
    with Upstream(answer=answer_with_a) as upstream:
        tape = start_tape(upstream=upstream.url)
        reply = tape.chat([toy.user("q")])
    (before,) = tape.records(reply)

    done = run("worker", "--once", "--data-dir", tmp_path / "data", "--tokenizer", folder)

    assert done.returncode == 0, done.stderr
    assert before["attribution_failure"] == "no_tokenizer"
    assert tape.records(reply)[0]["content_attribution_complete"]
