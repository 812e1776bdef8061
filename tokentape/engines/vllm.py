"""vLLM."""

import re

from tokentape.engines.base import (
    Description,
    Engine,
    EvidenceRequest,
    Extras,
    Fetch,
    OwnFields,
    context_lengths,
    fetch_if_quick,
)
from tokentape.engines.given_ids import as_transfer
from tokentape.engines.preprocessing import (
    FUNCTION_FIELDS,
    Preprocessing,
    dumped_tool,
    parts_of,
    texts_of,
    with_calls_as,
    with_reasoning_as,
)
from tokentape.engines.token_calls import EVIDENCE
from tokentape.engines.vllm_tokens import VllmTokenCall
from tokentape.model import jsonio
from tokentape.model.exchange import Experts, Generation, Protocol, TokenIds
from tokentape.model.jsonio import JsonObject, as_object, fields_set, objects, without_nulls
from tokentape.model.marked import join
from tokentape.model.messages import SYSTEM_ROLES, calls_of, name_and_arguments, reasoning_of
from tokentape.protocols.choices import choice_count, output_limit_of
from tokentape.protocols.completions import prompts_of

_TRUE_FINISHES = re.compile(r"vllm-(0\.(29|[3-9]\d)|[1-9])")
_BEFORE_IDS = re.compile(r"0\.([2-9]\.|10\.[01]\b)")  # A build without tags says 0.1.
_DEFAULT_MAX_LOGPROBS = 20
_BILLING_HEADER = "x-anthropic-billing-header"


class _Preprocessing(Preprocessing):
    always_parses_arguments = True

    def message(self, message: JsonObject, parts: bool) -> JsonObject:
        content = parts_of(message)
        if message["role"] == "system":
            content = _without_billing_header(content)
        message = message | {"content": content}
        spelled = with_reasoning_as(message, "reasoning", "reasoning_content", "thinking")
        spelled = with_calls_as(spelled, ("id", "function", "type"), ("arguments", "name"))
        return spelled | self._content(message, parts)

    def arranged(self, messages: list[JsonObject], template: str) -> list[JsonObject]:
        knows_developer = not template or '"developer"' in template or "'developer'" in template
        if knows_developer or all(message["role"] != "developer" for message in messages):
            return messages
        return _with_one_system_message(messages)

    def processor_kwargs(self, settings: JsonObject) -> JsonObject:
        return as_object(settings.get("mm_processor_kwargs"))

    def background(self, settings: JsonObject) -> list[int] | None:
        reading = as_object(as_object(settings.get("media_io_kwargs")).get("image"))
        colour: list[int] = reading.get("rgba_background_color") or [255, 255, 255]
        return colour

    def tools(self, request: JsonObject) -> list[JsonObject] | None:
        if request.get("tools") is None:
            return None
        return [dumped_tool(tool, FUNCTION_FIELDS) for tool in objects(request["tools"])]

    def arguments(self, request: JsonObject) -> JsonObject:
        effort = request.get("reasoning_effort")
        implied = {} if effort is None else {"enable_thinking": effort != "none"}
        given = as_object(request.get("chat_template_kwargs"))
        return implied | without_nulls(given) | fields_set(request, "reasoning_effort", "documents")


class Vllm(Engine):
    name = "vllm"
    title = "vLLM"
    gives_evidence = True
    ends_on_eos = True
    echoes_with_ids = False
    preprocessing = _Preprocessing()
    ids_advice = "Pass --token-route. Older releases omit ids, above all in streamed tool calls."
    logprobs_advice = "Check that --max-logprobs and speculative decoding allow logprobs."
    token_call = VllmTokenCall
    fingerprint: str | None = None
    _version: str | None = None
    _context_lengths: tuple[object, ...] = ()

    def _own_switches(
        self, protocol: Protocol, request: JsonObject, extras: Extras
    ) -> EvidenceRequest:
        return _VllmRequest(self, protocol, request, extras)

    @staticmethod
    def wrote(response: JsonObject) -> bool:
        return str(response.get("system_fingerprint")).startswith("vllm")

    @staticmethod
    def own_fields(response: JsonObject, choice: JsonObject, index: int) -> OwnFields:
        def experts(_: Extras) -> Experts:
            return VllmTokenCall.decode_experts(encoded, 0, 0)

        encoded = choice.get("routed_experts") or ""
        stop, versions = choice.get("stop_reason"), choice.get("weight_versions")
        return OwnFields(None, (), stop, versions, None, experts if encoded else None)

    @staticmethod
    async def is_behind(fetch: Fetch) -> bool:
        return list(await fetch("/version")) == ["version"]

    def judge_end(
        self, generation: Generation, request: JsonObject, response: JsonObject, choice: JsonObject
    ) -> None:
        """Up to 0.28, a reply that has begun a call says `tool_calls` however it ends."""
        if (
            generation.finish_reason != "tool_calls"
            or generation.stop_reason is not None
            or EVIDENCE in choice
            or _TRUE_FINISHES.match(str(response.get("system_fingerprint")))
        ):
            return
        generation.stop_tokens = 0  # Attribution marks it if the tokenizer knows it for a stop.
        written = "".join(
            str(name_and_arguments(call)[1]) for call in calls_of(generation.message)[-1:]
        )
        entries = objects(as_object(choice.get("logprobs")).get("content"))
        last = str(entries[-1].get("token")) if entries else ""
        if self._is_at_limit(generation, request):
            generation.finish_reason = "length"
        elif _ends_in_call(last, written):
            generation.finish_reason = "abort"

    def _is_at_limit(self, generation: Generation, request: JsonObject) -> bool:
        prompt, output = generation.prompt_token_ids, generation.token_ids
        if output is None:
            return False
        fills_context = prompt is not None and len(prompt) + len(output) in self._context_lengths
        return fills_context or len(output) == output_limit_of(request)

    def tokenize_request(self, chat_request: JsonObject) -> JsonObject:
        # Unlike Chat, this route reads reasoning under one name only.
        messages = [
            message | {"reasoning": reasoning_of(message)} if reasoning_of(message) else message
            for message in objects(chat_request.get("messages"))
        ]
        return super().tokenize_request(chat_request) | {"messages": messages}

    def prompt_fields(self, request: JsonObject, ids: TokenIds | list[int]) -> JsonObject | None:
        # With either switch, vLLM would render the messages and say nothing.
        renders = request.get("echo") or request.get("return_prompt_text")
        return None if renders else as_transfer(request, ids)

    async def describe(self, cards: list[JsonObject], fetch: Fetch) -> Description:
        self._context_lengths = tuple(context_lengths(cards).values())
        roots = {card.get("id"): card.get("root") for card in cards}
        # A LoRA's own root is the adapter, which need not hold a tokenizer.
        found = {card.get("id"): roots.get(card.get("parent") or card.get("id")) for card in cards}
        if version := as_object(await fetch_if_quick(fetch, "/version")).get("version"):
            self._version = str(version)
        lacks_ids = not self.by_tokens and _BEFORE_IDS.match(str(self._version))
        return Description(
            {str(m): root for m, root in found.items() if isinstance(root, str)},
            version=self._version,
            missing_ids="is too old to give token ids on Chat. Upgrade it." if lacks_ids else None,
        )


class _VllmRequest(EvidenceRequest):
    def __init__(
        self, engine: Vllm, protocol: Protocol, request: JsonObject, extras: Extras
    ) -> None:
        super().__init__()
        self._engine = engine
        self._finish_chunks: list[JsonObject] = []
        self._unsent_echoes: dict[int, str] = {}
        self._blanked: list[str] = []
        self._ask_for_usage(request)
        self._turn_on(request, "return_weight_versions")
        if protocol is Protocol.COMPLETIONS and request.get("echo"):
            self._ask_with_echo(request)
        else:
            self._turn_on(request, "return_token_ids")
            self._ask_for_logprobs(protocol, request)
            if "return_token_ids" in self.switches:
                self._blanked.append("prompt_token_ids")
        if protocol is Protocol.CHAT and "logprobs" in self.switches:
            if request.get("top_logprobs"):
                del self.switches["logprobs"]  # Invalid without it, and so it must stay.
            elif request.get("top_logprobs", 0) is None:
                self.switches["top_logprobs"] = 0  # A null there turns logprobs off.
        # Ids in place of token text would show to a caller who reads the logprobs too.
        if extras.top_logprobs and "logprobs" in self.switches:
            # Chat counts the sampled token among them. One more may be more than is allowed.
            needs_one_more = (
                protocol is Protocol.CHAT and extras.top_logprobs != _DEFAULT_MAX_LOGPROBS
            )
            self._ask_for_top(protocol, extras.top_logprobs + needs_one_more)
            self._turn_on(request, "return_tokens_as_token_ids")
        self._blanked += [
            field
            for switch, field in (
                ("logprobs", "logprobs"),
                ("return_token_ids", "token_ids"),
                ("return_weight_versions", "weight_versions"),
            )
            if switch in self.switches
        ]

    def _ask_with_echo(self, request: JsonObject) -> None:
        """With `return_token_ids`, vLLM leaves the echoed prompt out of the text."""
        self._ask_for_logprobs(Protocol.COMPLETIONS, request)
        if "logprobs" in self.switches and request.get("prompt_logprobs") is None:
            self._blanked.append("prompt_logprobs")
        if request.get("return_token_ids"):
            return
        prompts = prompts_of(request)
        if all(isinstance(p, str) for p in prompts) and not request.get("truncate_prompt_tokens"):
            self._turn_on(request, "return_token_ids")
            count = choice_count(request)
            self._unsent_echoes = dict(enumerate(p for p in prompts for _ in range(count)))
            if not request.get("stream"):  # An echoing stream has them unasked.
                self._blanked.append("prompt_token_ids")
        elif "logprobs" in self.switches:
            # We cannot spell this prompt, so the ids travel in logprobs that nobody else reads.
            self._turn_on(request, "return_tokens_as_token_ids")

    def hide(self, body: JsonObject) -> bool:
        choices = objects(body.get("choices"))
        is_finish = False
        for choice in choices:
            is_finish = is_finish or bool(choice.get("finish_reason"))
            if self._unsent_echoes and choice.get("token_ids") is not None:
                echo = self._unsent_echoes.pop(choice.get("index", 0), "")
                choice["text"] = f"{echo}{choice.get('text') or ''}"
            for field in self._blanked:
                if field in choice:
                    choice[field] = None
        if "prompt_token_ids" in body and "prompt_token_ids" in self._blanked:
            body["prompt_token_ids"] = None
        hides_usage = (is_finish or "usage" in body) and "stream_options" in self.switches
        if hides_usage and not self._hide_usage(body, is_finish, bool(choices)):
            return False
        if is_finish or len(choices) != 1 or choices[0].get("delta") != {}:
            return True
        # Nothing but evidence, and without ids vLLM would have skipped it.
        return "return_token_ids" not in self.switches or bool(choices[0].get("logprobs"))

    def _hide_usage(self, chunk: JsonObject, is_finish: bool, has_choices: bool) -> bool:
        """Drop the usage, and move the fingerprint back from it to the finish chunks."""
        usage = chunk.pop("usage", None)
        if is_finish and "system_fingerprint" not in chunk:
            self._finish_chunks.append(chunk)
        elif usage and not has_choices:
            self._engine.fingerprint = chunk.get("system_fingerprint")
        else:
            return True
        # The last finish chunk is still held by the relay, so this reaches the agent.
        for finish in self._finish_chunks if self._engine.fingerprint else ():
            finish["system_fingerprint"] = self._engine.fingerprint
        return has_choices


def _ends_in_call(piece: str, arguments: str) -> bool:
    """Whether a reply's last token is part of a call's arguments, and so is no stop token."""
    piece = piece.strip()
    if (closed := jsonio.load_object(arguments)) is None:
        return piece in arguments or piece.startswith("token_id:")  # Its id tells nothing here.
    # Some parsers close the JSON of a call that was cut.
    return bool(piece and closed) and str([*closed.values()][-1]).rstrip().endswith(piece)


def _without_billing_header(parts: list[JsonObject]) -> list[JsonObject]:
    kept = []
    for part in parts:
        if not part.get("text", "").startswith(_BILLING_HEADER):
            kept.append(part)
        elif rest := part["text"].partition("\n")[2]:
            kept.append(part | {"text": rest})
    return kept


def _with_one_system_message(messages: list[JsonObject]) -> list[JsonObject]:
    others = [message for message in messages if message["role"] not in SYSTEM_ROLES]
    if others == messages[1:]:
        return [messages[0] | {"role": "system"}, *others]
    texts = [join("\n", texts_of(m)) for m in messages if m["role"] in SYSTEM_ROLES]
    return [{"role": "system", "content": join("\n\n", filter(None, texts))}, *others]
