"""The one place where tokenizers are loaded."""

import functools
import json
import re
from pathlib import Path
from typing import Any

from tokentape.tokenization.rendering.chat_model import ChatModel
from tokentape.tokenization.rendering.natives import native_name
from tokentape.tokenization.rendering.preserving import (
    PRESERVING,
    preserves,
    preserving_template,
)

_REMOVING = {option: not value for option, value in PRESERVING.items()}
# Such a template keeps the model's own spelling of the arguments. The others need an object.
_WRITES_JSON_TEXT = re.compile(
    r"(?:\{\{-?|[+~]) *[\w.]+(?:\.arguments|(?:\['function'\])?\['arguments'\]) *(?:-?\}\}|[+~])"
)


def get_tokenizer(base_model: str | Path, revision: str | None = None, **kwargs: Any) -> Any:
    """Load a transformers tokenizer from the Hugging Face hub or a folder.

    Its `apply_chat_template` preserves history: a conversation with one more turn renders as the
    earlier prompt and answer, followed by that turn. `preserve_thinking=False`,
    `clear_thinking=True` or `drop_thinking=True`, given here or there, restores the stock
    behaviour. Other options go to `AutoTokenizer.from_pretrained`. Code from the model's repository
    runs only with `trust_remote_code=True`.
    """
    name = _without_variant(str(base_model))
    removal = {option: kwargs.pop(option) for option in PRESERVING if option in kwargs}
    template = kwargs.pop("chat_template", None)
    from transformers import AutoTokenizer  # It takes seconds to import.

    options = {"trust_remote_code": False, "revision": revision, **kwargs}
    tokenizer: Any = AutoTokenizer.from_pretrained(name, **options)
    own = tokenizer.chat_template
    native = native_name(tokenizer.get_added_vocab(), bool(own), name)
    tokenizer.chat_template = template or own
    if preserves(removal) and (given := tokenizer.chat_template):
        is_named = isinstance(given, dict)
        tokenizer.chat_template = (
            {key: preserving_template(text) for key, text in given.items()}
            if is_named
            else preserving_template(given)
        )
    tokenizer.apply_chat_template = _ApplyChatTemplate(
        tokenizer, None if template else native, PRESERVING if preserves(removal) else _REMOVING
    )
    return tokenizer


class _ApplyChatTemplate:
    """Stands in for the method on one instance, so that the tokenizer keeps its class."""

    def __init__(self, tokenizer: Any, native: str | None, history: dict[str, bool]) -> None:
        self._tokenizer = tokenizer
        self._history = history
        self._loaded_template = tokenizer.chat_template
        self._native = native

    @property
    def native(self) -> str | None:
        """The family's encoder, until someone gives the tokenizer a template."""
        return self._native if self._tokenizer.chat_template == self._loaded_template else None

    def __call__(
        self,
        conversation: Any,
        tools: Any = None,
        documents: Any = None,
        chat_template: str | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        given = {option: kwargs[option] for option in PRESERVING if option in kwargs}
        history = (PRESERVING if preserves(given) else _REMOVING) if given else self._history
        kwargs |= history
        apply = functools.partial(type(self._tokenizer).apply_chat_template, self._tokenizer)
        is_batch = bool(conversation) and isinstance(conversation[0], list | tuple)
        chats = conversation if is_batch else [conversation]
        if chat_template is None and self.native:
            opens = args[0] if args else kwargs.get("add_generation_prompt", False)
            texts = [self._encode(chat, tools, opens, kwargs) for chat in chats]
            # transformers does the rest, such as padding, with a template that only repeats.
            chats = [[{"role": "user", "content": text}] for text in texts]
            chat_template, kwargs["continue_final_message"] = "{{ messages[0].content }}", False
        elif not _WRITES_JSON_TEXT.search(self._tokenizer.get_chat_template(chat_template, tools)):
            chats = [[_with_object_arguments(message) for message in chat] for chat in chats]
        chats = chats if is_batch else chats[0]
        return apply(chats, tools, documents, chat_template, *args, **kwargs)

    def _encode(self, messages: Any, tools: Any, opens: bool, arguments: dict[str, Any]) -> str:
        request = {
            "messages": list(messages),
            "tools": tools,
            "chat_template_kwargs": arguments,
            "add_generation_prompt": opens,
            "continue_final_message": arguments.get("continue_final_message"),
        }
        renderer = ChatModel.of(self._tokenizer).renderer(None, preserving=True)
        return renderer.render(request, check=False).text


def _with_object_arguments(message: Any) -> Any:
    if not isinstance(message, dict) or not message.get("tool_calls"):
        return message
    calls = []
    for call in message["tool_calls"]:
        function = call.get("function") if isinstance(call, dict) else None
        if isinstance(function, dict) and isinstance(function.get("arguments"), str):
            parsed = json.loads(function["arguments"] or "{}")
            call = call | {"function": function | {"arguments": parsed}}
        calls.append(call)
    return message | {"tool_calls": calls}


def _without_variant(name: str) -> str:
    """`org/model:variant` names a checkpoint or an adapter of `org/model`."""
    if Path(name).expanduser().is_dir():
        return str(Path(name).expanduser())
    if name.startswith(("/", ".", "~")):
        raise FileNotFoundError(f"There is no folder {name}")
    return name.partition(":")[0]
