"""`--engine tinker` against SkyRL's server for that API. It compiles for each size of call."""

import json

import anthropic
import numpy as np
import openai
import pytest
import tinker

from tests.support.exports import command
from tests.support.lab import engine_url, forward_pass, stop
from tests.support.toy import user

pytestmark = [pytest.mark.live, pytest.mark.usefixtures("patient_preserving")]

KEY, LIMIT = "tml-any", 16
# Their greedy answers end within the limit, or they could not be continued.
QUESTIONS = [f"What is the capital of {country}?" for country in ("France", "Italy", "Spain")]


def teardown_module():
    stop("tinker")


@pytest.fixture
def service(monkeypatch):
    monkeypatch.setenv("TINKER_TELEMETRY", "0")
    monkeypatch.setenv("TINKER_BASE_URL", url := engine_url("tinker"))
    monkeypatch.setenv("TINKER_API_KEY", KEY)
    return url


@pytest.fixture
def model(service):
    offered = tinker.RestClient(base_url=service).get_server_capabilities().result()
    return offered.supported_models[0].model_name


@pytest.fixture
def tape(service, model, start_tape):
    pins = [f"model={model}", f"max_tokens={LIMIT}", "temperature=0"]
    return start_tape(engine="tinker", upstream=service, pin=pins, preserve_history=True)


def chat(url, history, stream):
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="k").chat.completions
    reply = client.create(model="any", messages=history, stream=stream)
    if stream:
        return "".join(chunk.choices[0].delta.content or "" for chunk in reply)
    return reply.choices[0].message.content


def messages(url, history, stream):
    client = anthropic.Anthropic(base_url=url, api_key="k").messages
    request = {"model": "any", "messages": history, "max_tokens": 100}
    if stream:
        with client.stream(**request) as events:
            return events.get_final_text()
    return client.create(**request).content[0].text


def responses(url, history, stream):
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="k").responses
    reply = client.create(model="any", input=history, stream=stream)
    return (list(reply)[-1].response if stream else reply).output_text


def converse(tape, name, ask, questions=QUESTIONS):
    history = []
    for turn, question in enumerate(questions):
        history.append(user(question))
        said = ask(f"{tape.url}/g/g/t/{name}", history, stream=turn % 2 == 1)
        print(name, repr(said))
        history.append({"role": "assistant", "content": said})
    (record,) = tape.records(name)
    return record


def errors_of(record, scores):
    errors = np.abs(np.array(scores, float) - np.array(record["logprobs"], float))
    return errors[np.array(record["loss_mask"]) == 1]


def test_each_sdks_conversation_is_one_record_with_true_logprobs(tape):
    records = [converse(tape, ask.__name__, ask) for ask in (chat, messages, responses)]

    for record in records:
        assert [generation["trained"] for generation in record["generations"]] == [True] * 3
        assert record["content_attribution_complete"]
        notes = [e["notes"]["preserve_history"] for e in tape.exchanges(record["trajectory_id"])]
        assert [note["outcome"] for note in notes] == ["as_sent", "preserved", "preserved"]
    scores = forward_pass("smollm2", [record["token_ids"] for record in records])
    errors = np.concatenate(list(map(errors_of, records, scores)))
    print(f"{len(errors)} logprobs: at most {errors.max():.1e}")
    assert errors.max() < 1e-3


def test_a_step_on_the_exported_rows_gives_a_checkpoint_to_sample(tape, service, model, tmp_path):
    for reward, question in enumerate(QUESTIONS[:2]):
        converse(tape, f"t{reward}", chat, [question, QUESTIONS[2]])
        tape.label(f"t{reward}", reward=reward)
    options = ["--format=tinker", "--file-type=jsonl", f"--data-dir={tmp_path}/data"]
    command("export", tmp_path / "out", *options)
    files = (tmp_path / "out").glob("*/*.jsonl")
    rows = [json.loads(line) for file in files for line in file.read_text().splitlines()]
    trainer = tinker.ServiceClient(base_url=service).create_lora_training_client(model, 4).result()

    def datum(row):
        inputs = {name: tinker.TensorData(**data) for name, data in row["loss_fn_inputs"].items()}
        return tinker.Datum(tinker.ModelInput.model_validate(row["model_input"]), inputs)

    def column(name):
        return np.concatenate([row["loss_fn_inputs"][name]["data"] for row in rows])

    def drift():
        """Return how far the trainer's logprobs are from the sampled ones."""
        done = trainer.forward_backward(list(map(datum, rows)), "importance_sampling").result()
        scores = np.concatenate([output["logprobs"].tolist() for output in done.loss_fn_outputs])
        return (scores - column("logprobs"))[column("advantages") != 0]

    before = drift()
    trainer.optim_step(tinker.AdamParams(learning_rate=1e-4)).result()
    gain = drift() @ column("advantages")[column("advantages") != 0]
    checkpoint = trainer.save_weights_for_sampler("step-1").result().path
    tape.put("/api/v1/pins", json={"model": checkpoint}).raise_for_status()
    record = converse(tape, "trained", chat, QUESTIONS[:2])

    moved = errors_of(record, *forward_pass("smollm2", [record["token_ids"]])).max()
    print(f"{len(before)} logprobs: at most {abs(before).max():.1e}; {gain=:.3f}, {moved=:.3f}")
    assert (len(rows), abs(before).max() < 1e-3, gain > 0.01) == (2, True, True)
    assert moved > 1e-3
    assert record["content_attribution_complete"]
    generations = [exchange["generations"][0] for exchange in tape.exchanges("trained")]
    assert [g["weight_versions"][0]["version"] for g in generations] == [checkpoint] * 2
