"""Images on the token route, and `--preserve-history` across them, in Qwen3-VL's template."""

import base64
import copy
import json
import re
from contextlib import ExitStack

import numpy as np
import pytest

from tests.support import recordings, vocabularies
from tests.support.pictures import image_part, png
from tests.support.replies import message_of, whole
from tests.support.servers import in_thread
from tests.support.token_engine import END, EXPERTS_PER_TOKEN, TokenEngine, ids_of, routing_of
from tests.support.toy import user
from tokentape.engines.images import added_ranges, unexpanded

GENERATE = "/inference/v1/generate"
RELEASES = {"vllm": "vllm-0.35.0", "sglang": "sglang-1.0.1"}
PAD = 151655
ONE, OTHER, WIDE = (image_part(picture) for picture in (png(1), png(2), png(3, 256, 64)))
only_vllm = pytest.mark.parametrize("shared", ["vllm"], indirect=True)
only_sglang = pytest.mark.parametrize("shared", ["sglang"], indirect=True)


class SeeingEngine(TokenEngine):
    """Expands each placeholder by its picture's width. The recordings show the real answers."""

    def __init__(self, owner):
        super().__init__(owner)
        self.answer = self._sort
        self.reset()

    def reset(self):
        self.respond, self.calls = self._see, []
        self.rewrite = lambda prompt: prompt
        self.abort_after = None
        # The tokenizer itself would spell this with fewer tokens.
        self.say("Hel", "lo", END)

    @property
    def urls(self):
        return _urls(self.calls[-1].json)

    @property
    def prompt(self):
        return _sent(self.calls[-1].json)

    def _sort(self, seen, reply):
        """The proxy's own trials of one token may come at any time."""
        sampling = seen.json.get("sampling_params", seen.json)
        if 1 in (sampling.get("max_tokens"), sampling.get("max_new_tokens")):
            return self._answer(seen, reply)
        self.calls.append(seen)
        return self.respond(seen, reply)

    @property
    def sampling(self):
        return self.calls[-1].json["sampling_params"]

    def _see(self, seen, reply):
        request = seen.json
        if not _urls(request):
            return self._answer(seen, reply)
        widths = (int.from_bytes(base64.b64decode(url[22:])[16:20]) for url in _urls(request))
        counts = [(next(widths) // 16 if token == PAD else 1) for token in _sent(request)]
        served = self.rewrite(np.repeat(_sent(request), counts).tolist())
        part = copy.copy(self)
        if (cut := self.abort_after) is not None:
            part.ids, part.finish = self.ids[:cut], "abort"
            self.ids, self.abort_after = self.ids[cut:], None
        if self.owner == "sglang":
            body = part._generate(request | {"input_ids": served}, part.ids, 0, len(part.ids))
        else:
            asked = request["sampling_params"] | {"prompt": served, "stream": False}
            body = part._completion(asked, part.ids, 0, len(part.ids))
            scores = body["choices"][0]["logprobs"]["token_logprobs"]
            entries = [{"logprob": score, "top_logprobs": []} for score in scores]
            body["choices"][0]["logprobs"] = {"content": entries}
            body["usage"] = {"prompt_tokens": len(served), "completion_tokens": len(part.ids)}
        body["prompt_token_ids"] = served
        data = json.dumps(body).encode()
        return reply.stream([data]) if request["stream"] else reply.send(data)


def _sent(request):
    return request.get("token_ids") or request.get("input_ids") or request["prompt"]


def _urls(request):
    return request.get("image_data") or [part["url"] for part in request.get("content_parts", ())]


@pytest.fixture(scope="module", params=["vllm", "sglang"])
def shared(request, tmp_path_factory):
    template = tmp_path_factory.mktemp("template") / "vl.jinja"
    template.write_text(vocabularies.template("qwen3_vl"))
    settings = {"token_route": True, "preserve_history": True, "resume_aborted": True}
    settings |= {"chat_template": str(template), "data_dir": tmp_path_factory.mktemp("data")}
    with ExitStack() as stack:
        engine = stack.enter_context(SeeingEngine(request.param))
        settings |= {"upstream": engine.url}
        yield engine, stack.enter_context(in_thread(inline=True, **settings)), settings


@pytest.fixture
def engine(shared):
    shared[0].reset()
    return shared[0]


@pytest.fixture
def agent(engine, shared, request, patient_preserving):
    return Agent(shared[1], re.sub(r"\W", "-", request.node.name)[-100:])


class Agent:
    def __init__(self, tape, name):
        self.tape, self.name, self.messages = tape, name, []

    def show(self, *parts, words="Look", **fields):
        self.messages.append(user([*parts, {"type": "text", "text": words}]))
        self.reply = self.tape.chat(self.messages, f"/t/{self.name}", **fields)
        if choices := whole(self.reply).get("choices"):
            self.messages.append(choices[0]["message"])
        return self

    @property
    def exchange(self):
        return self.tape.exchanges(self.name)[-1]

    @property
    def generation(self):
        return self.exchange["generations"][0]

    @property
    def note(self):
        note = self.exchange["notes"]["preserve_history"]
        return note["outcome"], note["reason"]

    @property
    def refusal(self):
        return self.reply.status_code, self.reply.json()["error"]["message"]


def replay(engine, stream, edit=lambda body: body):
    name = f"{RELEASES[engine.owner]}.image-{'stream' if stream else 'whole'}.txt"
    body = edit((recordings.FOLDER / "token-route" / name).read_bytes())
    kind = {"content-type": "text/event-stream"} if stream else {}
    engine.respond = lambda _, reply: reply.send(body, headers=kind)


def without_prompt_ids(body):
    return re.sub(rb'"prompt_token_ids":\[.*?\]', b'"prompt_token_ids":null', body)


def prompt_with(pads):
    image = f"<|vision_start|>{'<|image_pad|>' * pads}<|vision_end|>"
    return ids_of(f"<|im_start|>user\n{image}Hi SAY[hello]{END}\n<|im_start|>assistant\n")


def test_the_ids_that_the_real_engine_expanded_are_the_evidence(engine, agent, stream):
    replay(engine, stream)

    agent.show(ONE, words="Hi SAY[hello]", stream=stream, stream_options={"include_usage": True})

    assert (engine.prompt, engine.urls) == (prompt_with(1), [ONE["image_url"]["url"]])
    assert engine.sampling.get("max_tokens") is engine.sampling.get("max_new_tokens") is None
    assert whole(agent.reply)["usage"]["prompt_tokens"] == len(prompt_with(8))
    assert agent.generation["prompt_token_ids"] == prompt_with(8)
    assert agent.generation["evidence_problem"] is None
    assert agent.exchange["notes"]["token_route_images"] == {"added": [[5, 12]]}


@only_sglang
def test_a_reply_whose_prompt_is_not_reported_is_served_and_left_out(engine, agent, stream):
    replay(engine, stream, without_prompt_ids)

    agent.show(ONE, words="Hi SAY[hello]", stream=stream)

    assert "Hello there!" in message_of(whole(agent.reply))["content"]
    assert agent.generation["prompt_token_ids"] is None
    assert agent.generation["evidence_problem"] == "prompt_ids_missing"


def test_a_reply_that_was_sampled_without_the_images_is_withheld(engine, agent, stream):
    engine.rewrite = lambda _: engine.prompt

    agent.show(ONE, stream=stream)

    assert "has ignored the images" in agent.reply.text
    assert "Hello" not in agent.reply.text
    assert agent.exchange["status"] == "error"


@only_vllm
def test_a_closed_route_names_the_flag(engine, agent):
    engine.respond = lambda _, reply: reply.send({"error": {"message": "Disabled."}}, 403)

    status, message = agent.show(ONE).refusal

    assert (status, engine.calls[-1].path) == (400, GENERATE)
    assert "--enable-scale-out" in message


def test_bad_base64_goes_up_unread_and_the_answer_comes_back(engine, agent):
    url = "data:image/png;base64,!" + "A" * 300_000
    engine.respond = lambda _, reply: reply.send({"error": {"message": "No image."}}, 400)

    agent.show({"type": "image_url", "image_url": {"url": url}})

    assert (agent.refusal, engine.urls) == ((400, "No image."), [url])


def test_what_would_change_the_pixels_is_passed_on_or_refused(engine, agent):
    cases = [
        ([ONE], {"media_io_kwargs": {"image": {"image_mode": "L"}}}, "media_io_kwargs"),
        ([ONE | {"uuid": "a"}], {}, "uuid"),
        ([{"type": "image_url", "image_url": {"url": "data:,", "content_hash": "a"}}], {}, "hash"),
        ([{"type": "image_url", "image_url": None}], {}, "with a url"),
        ([ONE, {"type": "video_url", "video_url": {"url": "data:,"}}], {}, "video_url"),
    ]
    for parts, fields, named in cases:
        agent.messages = []
        status, message = agent.show(*parts, **fields).refusal
        assert (status, named in message) == (400, True), message
    assert engine.calls == []

    agent.messages = []
    agent.show(ONE, mm_processor_kwargs={"a": 1})

    if engine.owner == "sglang":
        assert engine.calls[-1].json["mm_processor_kwargs"] == {"a": 1}
    else:
        assert "mm_processor_kwargs" in agent.refusal[1]


def test_earlier_turns_keep_their_served_ids(engine, agent, stream):
    agent.show(stream=stream).show(ONE, WIDE, stream=stream)
    earlier = agent.generation

    agent.show(stream=stream).show(OTHER, stream=stream)

    assert agent.note == ("preserved", None)
    assert (engine.prompt.count(PAD), len(engine.urls)) == (3, 3)
    (record,) = agent.tape.records(agent.name)
    kept = earlier["prompt_token_ids"] + earlier["token_ids"]
    assert record["token_ids"][: len(kept)] == kept
    assert (record["token_ids"].count(PAD), sum(record["loss_mask"])) == (8 + 16 + 8, 4 * 3)
    assert record["content_attribution_complete"]
    assert [image["end"] - image["start"] for image in record["images"]] == [8, 16, 8]
    shown = agent.tape.api(f"/exchanges/{agent.exchange['id']}")["upstream_request"]
    assert engine.prompt in (shown.get("input_ids"), *shown.get("kv_transfer_params", {}).values())


@pytest.mark.parametrize("now", [OTHER, {"type": "text", "text": "[dropped]"}], ids=["new", "gone"])
def test_a_conversation_whose_earlier_image_differs_is_not_continued(agent, now):
    agent.show(ONE)
    agent.messages[0]["content"][0] = now

    assert agent.show(WIDE).note == ("as_sent", "no_match")


@only_sglang
def test_nor_is_one_whose_processor_settings_differ(agent):
    agent.show(ONE, images_config={"image_mode": "tiny"})

    assert agent.show(images_config={"image_mode": "large"}).note == ("as_sent", "no_match")


def test_an_address_goes_to_the_engine_and_is_not_continued(engine, agent):
    replay(engine, False)
    address = f"{engine.url}/screen.png"

    agent.show({"type": "image_url", "image_url": {"url": address}}, words="Hi SAY[hello]")

    assert engine.urls == [address]
    assert "/screen.png" not in [seen.path for seen in engine.seen]
    assert agent.note == ("as_sent", "media")


@only_vllm
def test_a_placeholder_that_the_model_sampled_takes_no_image(engine, agent):
    engine.say("Hel", "<|image_pad|>", END)
    agent.show()

    assert agent.show(ONE).note == ("as_sent", "media")
    assert engine.prompt.count(PAD) == 1


@only_sglang
def test_ids_that_the_engine_has_changed_are_recorded_and_not_continued(engine, agent):
    agent.show(ONE)
    engine.rewrite = lambda prompt: [prompt[0], 7, *prompt[2:]]

    assert agent.show(OTHER).note == ("ignored", "ids_ignored")
    assert agent.generation["prompt_token_ids"][1] == 7
    assert agent.show().note == ("as_sent", "media")


@only_sglang
def test_an_earlier_image_that_is_expanded_otherwise_is_not_called_preserved(engine, agent):
    agent.show(ONE)
    engine.rewrite = lambda prompt: [*prompt[:5], PAD, *prompt[5:]]

    assert agent.show().note == ("ignored", "ids_ignored")


@only_vllm
def test_a_template_that_numbers_images_goes_on_counting(engine, agent):
    for part in (ONE, OTHER, WIDE):
        agent.show(part, chat_template_kwargs={"add_vision_id": True})

    assert agent.note == ("preserved", None)
    said = vocabularies.tokenizer("qwen3").decode(engine.prompt)
    assert re.findall(r"Picture (\d)", said) == ["1", "2", "3"]


@pytest.mark.parametrize("cut", [0, 1])
def test_an_aborted_reply_goes_on_under_its_images(engine, agent, stream, cut):
    engine.abort_after = cut

    agent.show(ONE, words="Hi SAY[hello]", stream=stream)

    assert message_of(whole(agent.reply))["content"] == "Hello"
    assert (engine.prompt, len(engine.urls)) == (prompt_with(1) + ids_of("Hel")[:cut], 1)
    limit = engine.sampling.get("max_tokens") or engine.sampling["max_new_tokens"]
    assert limit == engine.context_length - len(prompt_with(8)) - cut
    assert agent.generation["prompt_token_ids"] == prompt_with(8)
    assert agent.generation["evidence_problem"] is None


@only_sglang
def test_a_record_that_begins_with_another_detail_has_all_its_routed_experts(
    engine, shared, start_tape
):
    settings = {k: v for k, v in shared[2].items() if k != "data_dir"} | {"preserve_history": False}
    engine.say("Hello", END)
    agent = Agent(start_tape(**settings, routed_experts=EXPERTS_PER_TOKEN), "a").show(ONE)
    agent.messages[0]["content"][0] = ONE | {"image_url": ONE["image_url"] | {"detail": "low"}}

    agent.show()

    _, second = agent.tape.records("a")
    assert second["routed_experts"] == routing_of(second["token_ids"][:-1]).tolist()


@only_sglang
def test_routed_experts_count_image_tokens_and_history_is_read_from_the_store(
    engine, shared, start_tape, patient_preserving
):
    settings = {k: v for k, v in shared[2].items() if k != "data_dir"}
    agent = Agent(start_tape(**settings, routed_experts=EXPERTS_PER_TOKEN, history_cache_mb=0), "a")

    agent.show(ONE).show(WIDE)

    assert agent.note == ("preserved", None)
    (record,) = agent.tape.records("a")
    assert record["routed_experts"] == routing_of(record["token_ids"][:-1]).tolist()
    assert engine.calls[-1].json["routed_experts_start_len"] > 8


@pytest.mark.parametrize(
    ("sent", "served", "is_expansion"),
    [
        ("aPb", "aPPPb", True),
        ("PP", "<1PP<2PP>\n<PP><PP>", True),
        ("aP\nb", "a<1PP\n<PP>\nb", True),
        ("aPb", "a<QQ>b", False),
        ("aPbc", "aPPbd", False),
    ],
)
def test_an_expansion_is_undone_exactly_or_not_at_all(sent, served, is_expansion):
    sent, served = (np.array(list(text.encode()), np.int32) for text in (sent, served))

    added = json.loads(json.dumps(added_ranges(sent, served)))

    assert (added is not None) == is_expansion
    assert np.array_equal(unexpanded(served, added), sent) == is_expansion
