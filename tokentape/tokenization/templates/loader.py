"""The one place where tokenizers are loaded."""

import functools
import inspect
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from tokentape.model.libraries import require
from tokentape.tokenization.templates.chat_model import ChatModel, native_name
from tokentape.tokenization.templates.encoder import Encoder
from tokentape.tokenization.templates.jinja import writes_json_text
from tokentape.tokenization.templates.patches import (
    PRESERVING,
    history_arguments,
    preserves,
    preserving_template,
)
from tokentape.tokenization.templates.renderer import Rendering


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
    options = {"trust_remote_code": False, "revision": revision, **kwargs}
    tokenizer = _from_pretrained(name, options)
    if not hasattr(tokenizer, "get_added_vocab"):
        # Where mistral-common is installed, tekken.json gets a class that takes no template.
        tokenizer = _from_pretrained(name, options | {"mistral_format": False})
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
        tokenizer, None if template else native, preserves(removal)
    )
    return tokenizer


def _from_pretrained(name: str, options: dict[str, Any]) -> Any:
    from transformers import AutoTokenizer  # It takes seconds to import.
    from transformers.models.auto.tokenization_auto import get_tokenizer_config

    try:
        return AutoTokenizer.from_pretrained(name, **options)
    except Exception:
        config, cached = {}, options.copy()
        cached["local_files_only"] = True
        with suppress(Exception):
            config = get_tokenizer_config(name, **cached)
        # transformers 4 trips over what 5 writes, with errors that point elsewhere.
        if "backend" in config:
            require("transformers", "5.0", f"The tokenizer of {name}")
        raise


class _ApplyChatTemplate:
    """Stands in for the method on one instance, so that the tokenizer keeps its class."""

    def __init__(self, tokenizer: Any, native: str | None, keeps_history: bool) -> None:
        self._tokenizer = tokenizer
        self.keeps_history = keeps_history
        self._loaded_template = tokenizer.chat_template
        self._native = native

    @property
    def native(self) -> str | None:
        """The family's encoder, until someone gives the tokenizer a template."""
        return self._native if self._tokenizer.chat_template == self._loaded_template else None

    def __call__(self, conversation: Any, *args: Any, **kwargs: Any) -> Any:
        apply = functools.partial(type(self._tokenizer).apply_chat_template, self._tokenizer)
        parameters = inspect.signature(apply).parameters
        options = dict(zip(list(parameters)[1:], args, strict=False), **kwargs)
        options |= history_arguments(options, self.keeps_history)
        is_batch = bool(conversation) and isinstance(conversation[0], list | tuple)
        chats = conversation if is_batch else [conversation]
        chosen = options.get("chat_template")
        if chosen is None and self.native:
            model = ChatModel.of(self._tokenizer)
            renderings = [_rendered(model, chat, options) for chat in chats]
            if options.get("tokenize", True) and renderings[0].escapes_bodies:
                rows = [Encoder(r, model.vocabulary, {}).peek(len(r.text)).ids for r in renderings]
                if "return_dict" in parameters:  # Its default changed in transformers 5.
                    options.setdefault("return_dict", parameters["return_dict"].default)
                return self._batched([row.tolist() for row in rows], is_batch, options)
            # transformers does the rest, such as padding, with a template that only repeats.
            chats = [[{"role": "user", "content": rendering.text}] for rendering in renderings]
            options |= {"chat_template": "{{ messages[0].content }}"}
            options |= {"continue_final_message": False}
        else:
            template = self._tokenizer.get_chat_template(chosen, options.get("tools"))
            if chosen is None and not self.keeps_history and preserves(options):
                options["chat_template"] = preserving_template(template)
            if not writes_json_text(template):
                chats = [[_with_object_arguments(message) for message in chat] for chat in chats]
        return apply(chats if is_batch else chats[0], **options)

    def _batched(self, rows: list[list[int]], is_batch: bool, options: dict[str, Any]) -> Any:
        """Finish ids that encoding their text again would not give."""
        limit, tensors = options.get("max_length"), options.get("return_tensors")
        if options.get("truncation"):
            kept = limit or self._tokenizer.model_max_length
            is_left = self._tokenizer.truncation_side == "left"
            rows = [row[-kept:] if is_left else row[:kept] for row in rows]
        encoded = self._tokenizer.pad(
            {"input_ids": rows if is_batch or tensors else rows[0]},
            padding=options.get("padding", False),
            max_length=limit if options.get("padding") == "max_length" else None,
            return_tensors=tensors,
        )
        return encoded if options.get("return_dict", True) else encoded["input_ids"]


def _rendered(model: ChatModel, messages: Any, options: dict[str, Any]) -> Rendering:
    request = {
        "messages": list(messages),
        "tools": options.get("tools"),
        "chat_template_kwargs": options,
        "add_generation_prompt": options.get("add_generation_prompt", False),
        "continue_final_message": options.get("continue_final_message"),
    }
    return model.renderer(None, preserving=True).render(request, check=False)


def _with_object_arguments(message: Any) -> Any:
    if not isinstance(message, dict) or not message.get("tool_calls"):
        return message
    calls = []
    for call in message["tool_calls"]:
        function = call.get("function") if isinstance(call, dict) else None
        if isinstance(function, dict) and isinstance(function.get("arguments"), str):
            try:
                parsed = json.loads(function["arguments"] or "{}")
            except ValueError as error:
                raise ValueError(
                    f"The arguments of a call to {function.get('name')!r} are not JSON, and this "
                    f"template needs an object: {error}"
                ) from None
            call = call | {"function": function | {"arguments": parsed}}
        calls.append(call)
    return message | {"tool_calls": calls}


def is_missing_folder(name: str) -> bool:
    """Whether a tokenizer's name cannot be a hub id, and is no folder here either."""
    with suppress(OSError, RuntimeError):  # The name may be too long, or an unknown user's.
        if Path(name).expanduser().is_dir():
            return False
    return name.startswith(("/", ".", "~"))


def _without_variant(name: str) -> str:
    """`org/model:variant` names a checkpoint or an adapter of `org/model`."""
    if Path(name).expanduser().is_dir():
        return str(Path(name).expanduser())
    if is_missing_folder(name):
        raise FileNotFoundError(f"There is no folder {name}")
    return name.partition(":")[0]
