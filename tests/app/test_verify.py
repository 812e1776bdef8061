import numpy as np
import pytest

from tests.support.postgres import free_port
from tests.support.servers import run
from tests.support.tampering import with_one_id_changed
from tests.support.toy import user
from tests.support.toy_model import ToyModel
from tokentape.app.verifying.comparison import Tolerance


@pytest.fixture
def model(upstream):
    model = ToyModel()
    upstream.answer = model.answer
    return model


@pytest.fixture
def verify(upstream, tmp_path):
    def run_it(*options, folder=tmp_path / "data"):
        result = run("verify", "--upstream", upstream.url, "--data-dir", folder, *options)
        return result.returncode, " ".join((result.stdout + result.stderr).split())

    return run_it


def collect(tape, count=3, **fields):
    for number in range(count):
        tape.chat([user(f"Task {number}")], max_tokens=40, **fields).raise_for_status()


@pytest.mark.parametrize("noise", [0, 0.02])
def test_records_agree_until_the_weights_change(model, tape, verify, noise):
    model.noise = noise
    collect(tape)

    status, output = verify()
    assert (status, "Compared 120 tokens of 3 records" in output) == (0, True), output

    model.weights = 1
    status, output = verify("--limit", "2")
    assert (status, "disagrees with 2 of 2 records" in output) == (1, True), output
    assert output.count("off: id") == 5


@pytest.mark.parametrize("noise", [0, 0.02])
@pytest.mark.parametrize(("field", "position"), [("prompt_token_ids", 2), ("token_ids", -1)])
def test_one_changed_id_is_a_mismatch(model, tape, verify, tmp_path, noise, field, position):
    model.noise = noise
    collect(tape, 1)

    status, output = verify(folder=with_one_id_changed(tape, tmp_path, field, position))

    assert (status, "disagrees with 1 of 1 record" in output) == (1, True), output


@pytest.mark.parametrize("mode", ["raw", "processed"])
def test_a_temperature_is_allowed_for_in_either_mode(model, tape, verify, mode):
    model.mode = mode
    collect(tape, temperature=0.6)

    status, output = verify()
    assert (status, f"logprobs are {mode}" in output) == (0, True), output

    model.weights = 1
    assert verify()[0] == 1


def test_a_wrongly_stated_mode_is_a_mismatch(model, upstream, start_tape, verify):
    collect(start_tape(upstream=upstream.url, logprobs_mode="processed"), temperature=0.6)

    assert verify()[0] == 1


def test_a_temperature_that_the_engine_filled_in_is_found(model, tape, verify):
    model.mode, model.default_temperature = "processed", 0.6
    collect(tape)

    status, output = verify()

    assert (status, "were sampled at 0.6" in output) == (0, True), output


def test_what_a_score_cannot_give_is_passed_over(model, tape, verify):
    model.mode = "processed"
    collect(tape, top_k=5)

    status, output = verify()

    assert (status, "120 processed_logprobs" in output) == (2, True), output


def test_other_weight_versions_are_passed_over(model, tape, verify):
    for version in (1, 2):
        model.weights = version
        tape.put("/api/v1/weight-version", json={"weight_version": str(version)})
        collect(tape, version)

    status, output = verify()

    assert (status, "40 other_weight_version" in output, "80 tokens" in output) == (0, True, True)
    assert verify("--weight-version", "1")[0] == 1


def test_verifying_nothing_is_no_success(model, upstream, tape, verify, tmp_path):
    assert verify() == (2, "Error: Nothing was verified: there is no record to train on.")
    collect(tape, 1)

    status, output = verify("--max-tokens", "5")
    assert (status, "1 too_long" in output) == (2, True)

    upstream.answer = lambda _, reply: reply.send({"error": {"message": "No."}}, 400)
    assert verify() == (2, "Error: Nothing was verified. /v1/completions answered HTTP 400. No.")

    absent = run(
        "verify", f"--upstream=http://127.0.0.1:{free_port()}", "--data-dir", tmp_path / "data"
    )
    assert (absent.returncode, "cannot connect" in absent.stderr) == (2, True)


def test_an_engine_that_disagrees_with_itself_verifies_nothing(model, tape, verify):
    model.noise = 0.3
    collect(tape, 1)

    status, output = verify()
    assert (status, "disagrees with itself" in output) == (1, True), output
    assert verify("--tolerance", "3")[0] == 0


@pytest.mark.parametrize(
    ("noise", "errors", "is_allowed"),
    [
        ([0.01] * 255 + [1], [0.01] * 999 + [3], True),
        ([0.01] * 255 + [1], [0.01] * 999 + [5], False),
        ([0.09] * 256, [0.15] * 99, True),
        ([0.09] * 256, [0.3] * 99, False),
    ],
)
def test_no_noise_widens_the_tolerance_without_end(noise, errors, is_allowed):
    assert Tolerance.above(np.array(noise)).allows(np.array(errors)) == is_allowed
