"""Finding sensitive values in one text. Nothing here uses the network.

Kingfisher knows the providers' key formats, and libphonenumber the countries' numbering plans. The
patterns here add what a conversation has and source code does not.
"""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from enum import StrEnum
from functools import cache, lru_cache
from typing import Any, NamedTuple

import regex

from tokentape.export.files import ExportError
from tokentape.export.sensitive.escapes import readings, visible
from tokentape.export.sensitive.patterns import Patterns
from tokentape.model.libraries import LibraryVersionError, require
from tokentape.model.terms import NO_SPACES


class Kind(StrEnum):
    CREDENTIAL = "credential"
    EMAIL = "email"
    PHONE = "phone"
    CARD = "card"
    CUSTOM = "custom"

    def placeholder(self, number: int) -> str:
        return f"[{self.name}_{number}]"


PLACEHOLDER = re.compile(rf"\[?(?:{'|'.join(kind.name for kind in Kind)})_\d+\]?")


class Find(NamedTuple):
    start: int
    end: int
    kind: Kind
    value: str
    """The same for all spellings of it. Of a phone or a card, digits."""


# Prose without spaces touches an address, so it is part of one only where nothing else is.
_LETTER = rf"[[\p{{L}}\p{{M}}]--{NO_SPACES}]"
_UNSPACED_NAME = rf"[{NO_SPACES}[\d--0-9]]{{1,16}}"
_LOCAL = rf"(?<![{_LETTER}\d_])[{_LETTER}\d_][{_LETTER}\d._%+'\-]{{0,63}}"
_LABEL, _TOP = rf"[{_LETTER}\d\-]{{1,63}}", rf"{_LETTER}{{2,24}}"
_EMAIL = regex.compile(
    rf"(?V1)(?:{_LOCAL}|{_UNSPACED_NAME})@"
    rf"(?:(?:{_LABEL}|{_UNSPACED_NAME})\.){{1,8}}(?:{_TOP}|{NO_SPACES}{{2,4}})"
)
_AT, _DOT = r" ?[\[({](?i:at)[\])}] ?", r"(?: ?[\[({](?i:dot)[\])}] ?| (?i:dot) )"
_SPELLED_EMAIL = regex.compile(
    rf"(?V1)(?P<local>{_LOCAL}(?:{_DOT}{_LOCAL}){{0,3}})"
    rf"(?:{_AT}(?:{_LABEL}(?:\.|{_DOT})){{1,8}}|(?P<bare> (?i:at) )(?:{_LABEL}{_DOT}){{1,8}}){_TOP}"
)
_SPELLED_SIGN = re.compile(r"(?i)[\[({]at[\])}]|[ \[({]dot[ \])}]")
_AFTER_EMAIL_WORD = re.compile(r"(?i)mail(?: address)?(?: is)?\W{1,5}$")
_NO_EMAIL = re.compile(r"git@.*|.*\.(?:png|jpe?g|gif|svg|webp|service)")

_ALONE, _ENDED = r"(?<![A-Za-z0-9])(?<!\d\.)", r"(?![A-Za-z0-9])"
# Three digits after a card's 16 may be its last ones, or its security code, so both are tried.
_CARD = re.compile(
    rf"(?=[2-6]){_ALONE}(?=(?P<card>\d{{13,19}}|\d{{4}}[ -]\d{{6}}[ -]\d{{4,5}}"
    rf"|\d{{4}}(?P<gap>[ .-]{{1,3}})(?:\d{{4}}(?P=gap)){{2}}\d{{2,4}}){_ENDED}"
    rf"(?P<more>(?P=gap)\d{{3}}{_ENDED})?)"
)
_ISSUED = re.compile(
    r"(?=4|5[1-5]|2[2-7]|35|6[0245]|5018|5020|5038|5893|6304|6759|676[1-3])\d{16}(?:\d{3})?"
    r"|3[47]\d{13}|3[068]\d{12}|4\d{12}"
)

DIGITS = re.compile(
    rf"(?=[+(\d]){_ALONE}\(?\+?\(?\d(?:[ ()./-]{{0,3}}\d){{6,40}}"
    rf"(?:{_ENDED}|(?=(?:x|ext)\.?\d{{1,5}}\b))"
)
"""What may be a number of seven digits or more, in any grouping."""
_PHONE_WORD = r"phone|\btel\b|mobile|\bcell\b|\bfax|whatsapp|msisdn|\b(?:call|text|reach) (?:me|us)"
_AFTER_PHONE_WORD = re.compile(rf"(?i)(?:{_PHONE_WORD})[^\d\n,;]{{0,20}}$")
_NORTH_AMERICAN = re.compile(r"(?:1[ .-])?(?:\(\d{3}\) ?\d{3}[ .-]|\d{3}([.-])\d{3}\1)\d{4}")
_DATE = re.compile(r"\d{4}([./-])\d\d\1\d\d|\d\d?([./-])\d\d?\2\d{4}")

_PASSWORD_WORD = r"pass(?:word|wd|phrase|code)|pwd"
_KEY_WORD = r"secret|token|(?:api|access|secret|private|auth|account)[ _-]?key|credentials?"
_ASSIGNED = re.compile(
    rf"""(?i)(?:(?P<password>{_PASSWORD_WORD})|{_KEY_WORD})["'*`]{{0,3}}"""
    r"""(?: {0,3}(?:[:=]|=>|:=)[ *]{0,4}| (?:is|was|to):? )(?P<quote>["'`]?)"""
    r"""(?P<value>[^\s"'`<>]{6,512})"""
)
_NEXT_FIELD = re.compile(r"[&;,][\w-]+=.*|[.,;:)\]}*]+$")
_CODE = re.compile(r"^[$/~{%]|\w[(\[]|\*\*\*|\.\.\.|^\w+://|^\[[A-Z]+_\d+")
_AUTHORIZATION = re.compile(r"\b(?:[Bb]earer|Basic) ([A-Za-z0-9_.~+/-]{16,}=*)")
_PREFIXED = re.compile(r"(?<![A-Za-z0-9])(?:sk-[A-Za-z0-9_-]{20,}|A[KS]IA[A-Z0-9]{16})")
_AWS_SECRET = re.compile(r"(?<![\w/+])(?=\S*[a-z])(?=\S*[A-Z])[A-Za-z0-9/+]{40}(?![\w/+])")
# Kingfisher's rules expect a key to end as it does in code, and not at a sentence's punctuation.
_PUNCTUATION = re.compile(rb"[()\[\]{}<>,!?*|&]|[.:](?=\s|$)")

_TELLING_KEY = re.compile(f"(?i){_PASSWORD_WORD}|{_KEY_WORD}|{_PHONE_WORD}")
_SHORT, _SHORT_TEXTS_KEPT = 2000, 4096


@cache
def _scanner() -> Any:
    """Only Kingfisher's Validator and Revoker reach out, and neither is ever made."""
    from kingfisher_sdk import Scanner

    return Scanner()


class Detector:
    def __init__(self, patterns: Patterns) -> None:
        try:
            require("kingfisher-secret-scanner", "1.5", "--sensitive")
            require("phonenumbers", "9.0", "--sensitive")
        except LibraryVersionError as error:
            raise ExportError(f"{error} The extra `tokentape[sensitive]` has all.") from None
        import phonenumbers

        self._regions = [region.upper() for region in patterns.phone_regions or ["US"]]
        if unknown := set(self._regions) - phonenumbers.SUPPORTED_REGIONS:
            raise ExportError(f"--phone-region takes a code such as GB, not {min(unknown)!r}.")
        self._phonenumbers: Any = phonenumbers
        self._scanner = _scanner()
        composed = [unicodedata.normalize("NFC", pattern) for pattern in patterns.sensitive]
        self._sensitive = list(map(regex.compile, dict.fromkeys([*patterns.sensitive, *composed])))
        self._harmless = [regex.compile(pattern) for pattern in patterns.harmless]
        self._find_short = lru_cache(_SHORT_TEXTS_KEPT)(self._find)

    def find(self, text: str, key: str = "") -> Sequence[Find]:
        """Return the finds, which may overlap. `key` is the text's own in an object."""
        return (self._find_short if len(text) < _SHORT else self._find)(text, key)

    def _find(self, spelled: str, key: str) -> Sequence[Find]:
        before = f'{key}: "' if _TELLING_KEY.search(key) else ""
        shift, kept = len(before), set[Find]()
        for read in readings(before + spelled):
            for find in self._all_in(read.text):
                start, end = (at - shift for at in read.span(find.start, find.end))
                if end > 0 and not self._is_harmless(read.text[find.start : find.end]):
                    kept.add(Find(max(start, 0), end, find.kind, visible(find.value)))
            if read.text != spelled:
                kept |= {f for f in self._custom(spelled) if not self._is_harmless(f.value)}
        return sorted(kept)

    def _all_in(self, text: str) -> list[Find]:
        return [
            *(Find(a, b, Kind.CREDENTIAL, text[a:b]) for a, b in self._credentials(text)),
            *_emails(text),
            *_cards(text),
            *self._phones(text),
            *self._custom(text),
        ]

    def _is_harmless(self, value: str) -> bool:
        return any(pattern.fullmatch(value) for pattern in self._harmless)

    def _custom(self, text: str) -> Iterator[Find]:
        for pattern in self._sensitive:
            matches = pattern.finditer(text)
            yield from (Find(m.start(), m.end(), Kind.CUSTOM, m[0]) for m in matches if m[0])

    def _credentials(self, text: str) -> Iterator[tuple[int, int]]:
        # A byte for each character keeps the positions. With zero bytes it would read UTF-16.
        data = text.encode("ascii", "replace").replace(b"\0", b" ")
        for variant in {data, _PUNCTUATION.sub(b" ", data)}:
            for finding in self._scanner.scan(variant):
                place = finding.location
                if finding.visible and not PLACEHOLDER.fullmatch(finding.secret):
                    yield place["start_offset"], place["end_offset"]
        prefixed = [m for m in _PREFIXED.finditer(text) if m[0][0] == "A" or _looks_random(m[0])]
        yield from (match.span() for match in prefixed)
        for match in prefixed:
            if match[0][0] == "A":
                near = _AWS_SECRET.finditer(text, max(match.start() - 300, 0), match.end() + 300)
                yield from (secret.span() for secret in near)
        for match in _AUTHORIZATION.finditer(text):
            if _looks_random(value := match[1].rstrip(".")):
                yield match.start(1), match.start(1) + len(value)
        # An invisible character would become part of the value, so the other reading has those.
        for match in (m for m in _ASSIGNED.finditer(text) if visible(m[0]) == m[0]):
            value = match["value"] if match["quote"] else _NEXT_FIELD.sub("", match["value"])
            if _is_secret(value, is_password=bool(match["password"]), quoted=bool(match["quote"])):
                yield match.start("value"), match.start("value") + len(value)

    def _phones(self, text: str) -> Iterator[Find]:
        library = self._phonenumbers
        for run in DIGITS.finditer(text):
            start, written = run.start(), run[0]
            found = {m.span(): digits_of(m[0])[-10:] for m in _NORTH_AMERICAN.finditer(written)}
            is_international = "+" in written[:2]
            # Bare digits are more often an order's number, and two parts a decimal or a range.
            if is_international or len(re.findall(r"\d+", written)) > 2 or written[0] in "0(":
                leniency = library.Leniency
                strictness = leniency.POSSIBLE if is_international else leniency.STRICT_GROUPING
                for region in () if _DATE.match(written) else self._regions:
                    for match in library.PhoneNumberMatcher(written, region, strictness):
                        found[match.start, match.end] = str(match.number.national_number)
            is_named = _AFTER_PHONE_WORD.search(text[max(start - 32, 0) : start])
            if not found and is_named and len(digits_of(written)) <= 15:
                found = {} if _DATE.match(written) else {(0, len(written)): digits_of(written)}
            for (first, last), digits in found.items():
                yield Find(start + first, start + last, Kind.PHONE, digits.lstrip("0"))


def digits_of(text: str) -> str:
    return "".join(str(int(digit)) for digit in re.findall(r"\d", text))


def _emails(text: str) -> Iterator[Find]:
    for match in _EMAIL.finditer(text) if "@" in text else ():
        if not _NO_EMAIL.fullmatch(address := match[0].lower()):
            yield Find(match.start(), match.end(), Kind.EMAIL, address)
    for match in _SPELLED_EMAIL.finditer(text) if _SPELLED_SIGN.search(text) else ():
        # "Visit us at shop dot com" is no address.
        is_named = _AFTER_EMAIL_WORD.search(text[max(match.start() - 32, 0) : match.start()])
        if not match["bare"] or is_named or re.search(r"[\d._+ ]", match["local"]):
            yield Find(match.start(), match.end(), Kind.EMAIL, match[0].lower())


def _cards(text: str) -> Iterator[Find]:
    for match in _CARD.finditer(text):
        for written in {match["card"], match["card"] + (match["more"] or "")}:
            if _ISSUED.fullmatch(digits := digits_of(written)) and _passes_luhn(digits):
                yield Find(match.start(), match.start() + len(written), Kind.CARD, digits)


def _passes_luhn(digits: str) -> bool:
    doubled = (sum(divmod(int(d) * (1 + n % 2), 10)) for n, d in enumerate(reversed(digits)))
    return sum(doubled) % 10 == 0


def _looks_random(value: str) -> bool:
    """Names have few changes between digits, small letters and capitals."""
    return len(re.findall(r"\d[A-Za-z]|[A-Za-z]\d|[a-z][A-Z]{2}", value)) >= 2


def _is_secret(value: str, *, is_password: bool, quoted: bool) -> bool:
    """Tell a value from the prose or code that follows the same words."""
    if len(value) < 6 or _CODE.search(value):
        return False
    if is_password:
        return bool(re.search(r"\d|[!@#$%^&*+].", value)) or (quoted and not value.isalpha())
    return len(value) >= 12 and _looks_random(value)
