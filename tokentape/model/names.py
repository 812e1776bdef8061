"""Ids that we make, and the rules for names that users choose."""

import hashlib
import os
import re
from enum import StrEnum
from typing import TypeVar
from urllib.parse import urlsplit

from tokentape.model import clock

MAX_NAME_LENGTH = 256
STAND_IN, BEFORE = "_lost", ".before-"
"""They follow the id of a lost call, and that of a trajectory which was restarted."""
_MADE = re.compile(rf"(?:ex|traj|import)_[0-9a-f]{{20,}}(?:{STAND_IN})?")
_SET_ASIDE = re.compile(rf"{re.escape(BEFORE)}\d+$")
_Choice = TypeVar("_Choice", bound=StrEnum)


def new_id(prefix: str) -> str:
    """Return a unique id. Later ones sort later, which keeps inserts at the end of an index."""
    return f"{prefix}_{clock.now() // 1000:011x}{os.urandom(7).hex()}"


def id_in_run(name: str, run: str | None) -> str:
    """Return the id of a run's trajectory where another has the name as its id. It is stored."""
    mark = _digest(run or "", 5)
    return f"{name[: MAX_NAME_LENGTH - 17]}~{mark}{_digest(name + mark, 3)}"


def name_in(trajectory_id: str) -> str | None:
    """Return the name of which this is an `id_in_run`. Its last digits prove that it is one."""
    name, _, tail = trajectory_id.rpartition("~")
    return name if name and tail[10:] == _digest(name + tail[:10], 3) else None


def is_made(name: str) -> bool:
    """Whether all of an id is ours, so that it holds no text of a user's."""
    name = _SET_ASIDE.sub("", name)
    return bool(_MADE.fullmatch(name_in(name) or name))


def _digest(text: str, size: int) -> str:
    return hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=size).hexdigest()


def check_name(kind: str, name: str) -> str:
    """Return the name of a run, group or trajectory, or raise ValueError saying what is wrong."""
    if not 0 < len(name) <= MAX_NAME_LENGTH:
        raise ValueError(f"a {kind} name has 1 to {MAX_NAME_LENGTH} characters, not {len(name)}")
    if not name.isprintable():
        raise ValueError(f"the {kind} name {name!r} holds a character that cannot be printed")
    if name in (".", "..") or (kind in ("trajectory", "batch") and "/" in name):
        raise ValueError(f"the {kind} name {name!r} cannot be one segment of a URL path")
    return name


def one_of(choices: type[_Choice], name: str) -> _Choice:
    """Return the member with this value, or raise a ValueError that lists them all."""
    if name not in list(choices):
        raise ValueError(f"{name!r} is not one of: {', '.join(choices)}.")
    return choices(name)


def printable(text: str) -> str:
    """Spell control characters and lone surrogates as escapes, for SQL, logs and terminals."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def column_text(text: str | None) -> str | None:
    """Return a form of any text that every database can hold and index."""
    return None if text is None else printable(str(text))[:MAX_NAME_LENGTH]


def model_prefix(selector: str) -> str | None:
    """Return what precedes a final `*`. All models that begin so count as one, such as LoRAs."""
    return column_text(selector[:-1]) if selector.endswith("*") else None


def is_of_model(model: str | None, selector: str) -> bool:
    if (start := model_prefix(selector)) is None:
        return column_text(model) == column_text(selector)
    return model is not None and printable(model).startswith(start)


def upstream_name(url: str) -> str:
    """Return an upstream's address without its login and `/v1`. Raise ValueError if it is none."""
    parts = urlsplit(url)
    is_plain = url.isascii() and url.isprintable() and not set(url) & set(" ?#\\")
    if not (is_plain and parts.scheme in ("http", "https") and parts.hostname and parts.port != 0):
        raise ValueError("expected an address such as http://localhost:8000")
    path = parts.path.rstrip("/").removesuffix("/v1")
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{path}"


def host_and_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def counted(count: int, noun: str) -> str:
    plural = f"{noun[:-1]}ies" if noun.endswith("ry") else noun + "e" * noun.endswith("ch") + "s"
    return f"{count:,} {noun if count == 1 else plural}"
