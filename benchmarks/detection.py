"""Misses and false finds of `--sensitive`, on generated messages that are model-labelled.

    python -m benchmarks.detection

The detector's patterns must not be tuned on this set, or its figures say nothing. A value counts
as found only if none of its letters and digits is left. Each kind has hard forms on purpose.
"""

import base64
import json
import random
import string
import uuid
from collections import Counter, defaultdict
from collections.abc import Callable

import phonenumbers

from tokentape.export.sensitive.detection import Detector
from tokentape.export.sensitive.patterns import Patterns

EACH = 40
chance = random.Random(7411)
Forms = dict[str, Callable[[], str]]


def drawn(count: int, alphabet: str = string.ascii_letters + string.digits) -> str:
    return "".join(chance.choices(alphabet, k=count))


def digits(count: int) -> str:
    return drawn(count, string.digits)


def hexadecimal(count: int) -> str:
    return drawn(count, "0123456789abcdef")


def encoded(value: object) -> str:
    return base64.urlsafe_b64encode(json.dumps(value).encode()).decode().rstrip("=")


def person() -> str:
    first = chance.choice(["lucas", "a", "mei", "d'angelo", "françois", "Amara", "kit_07", "łucja"])
    return first + chance.choice(["", ".okafor", "-ng", "+bills", digits(2)])


def spelled_out() -> str:
    at, dot = chance.choice(
        [(" at ", " dot "), (" AT ", " DOT "), (" [at] ", " [dot] "), ("(at)", "."), (" @ ", ".")]
    )
    return f"{person()}{at}inbox{dot}example"


def phone(regions: str, form: int) -> str:
    kind = phonenumbers.PhoneNumberType.MOBILE
    number = phonenumbers.example_number_for_type(chance.choice(regions.split()), kind)
    number.national_number = number.national_number // 10_000 * 10_000 + chance.randrange(10_000)
    return phonenumbers.format_number(number, form)


def card(starts: str, length: int, separator: str = "") -> str:
    start = chance.choice(starts.split())
    body = start + digits(length - len(start) - 1)
    total = sum(sum(divmod(int(d) * (2 - n % 2), 10)) for n, d in enumerate(reversed(body)))
    whole = body + str(-total % 10)
    return separator.join(whole[at : at + 4] for at in range(0, length, 4))


_ABROAD = "GB DE FR IN BR JP NG AU MX CN"
_STYLE = phonenumbers.PhoneNumberFormat
VALUES: dict[str, Forms] = {
    "credential": {
        "OpenAI": lambda: f"sk-proj-{drawn(74)}{'T3Bl' + 'bkFJ'}{drawn(74)}",
        "Anthropic": lambda: f"sk-ant-api03-{drawn(93)}AA",
        "GitHub": lambda: f"github_pat_{drawn(22)}_{drawn(59)}",
        "GitLab": lambda: f"glpat-{drawn(20)}",
        "Google": lambda: f"AIza{drawn(35)}",
        "Slack": lambda: f"xoxb-{digits(12)}-{digits(13)}-{drawn(24)}",
        "SendGrid": lambda: f"SG.{drawn(22)}.{drawn(43)}",
        "npm": lambda: f"npm_{drawn(36)}",
        "Hugging Face": lambda: f"hf_{drawn(34, string.ascii_letters)}",
        "Shopify": lambda: f"shpat_{hexadecimal(32)}",
        "JWT": lambda: f"{encoded({'alg': 'HS256'})}.{encoded({'sub': drawn(20)})}.{drawn(43)}",
        "key of no provider": lambda: hexadecimal(32),
        "password": lambda: chance.choice(["Summer", "dragon", "Pa$$w"]) + digits(4) + "!x",
        "passphrase": lambda: "-".join(chance.sample(["red", "horse", "lamp", "tide", "oak"], 4)),
    },
    "email": {
        "plain": lambda: f"{person()}@{chance.choice(['inbox.example', 'cs.uni-x.example'])}",
        "capitals": lambda: f"{person()}@firm.example".upper(),
        "other script": lambda: (
            chance.choice(["ольга", "سارة", "राहुल", "たなか", "민수", "李明88", "สมชาย", "דנה"])
            + chance.choice(["@inbox.example", "@пример.испытание", "@例え.テスト"])
        ),
        "spelled out": spelled_out,
    },
    "phone": {
        "international": lambda: phone(f"US {_ABROAD}", _STYLE.INTERNATIONAL),
        "E.164": lambda: phone(f"US {_ABROAD}", _STYLE.E164),
        "national, US": lambda: phone("US CA", _STYLE.NATIONAL),
        "national, elsewhere": lambda: phone(_ABROAD, _STYLE.NATIONAL),
        "bare digits": lambda: phone("US", _STYLE.E164)[2:],
    },
    "card": {
        "plain": lambda: card("4 51 55 2221 6011 3530 62", 16),
        "spaces": lambda: card("4 51 55 2221 6011 3530 62", 16, " "),
        "dashes": lambda: card("4 52", 16, "-"),
        "15 digits": lambda: card("34 37", 15, chance.choice(["", " ", "-"])),
        "19 digits": lambda: card("4 62 6011 6304 56", 19, chance.choice(["", " ", "-"])),
    },
}
WORDS = {
    "credential": ["API key", "password", "token", "login"],
    "email": ["email", "address", "contact"],
    "phone": ["phone", "number", "mobile"],
    "card": ["card", "Visa", "payment method"],
}
SETTINGS: list[Callable[[str, str], str]] = [
    lambda word, value: f"I think the {word} is {value}, but the app keeps rejecting it",
    lambda word, value: f"Please delete my old {word} ({value}) from your system.",
    lambda _, value: value,
    lambda _, value: f"Confirming: **{value}** - is that right?",
    lambda word, value: json.dumps({"user": {word.replace(" ", "_"): value}, "page": 2}),
    lambda word, value: json.dumps({"stdout": f"{word}:\t{value}\nstatus:\tok"}),
    lambda word, value: f"account:\n  {word.replace(' ', '_')}: {value}\n  active: true",
    lambda word, value: f"id,{word},city\n1042,{value},Leeds",
    lambda word, value: f'<input name="{word}" value="{value}">',
    lambda _, value: f"新しいものは「{value}」です。",
]
HARMLESS: Forms = {
    "order number": lambda: f"Order #{digits(chance.randrange(7, 13))} has shipped.",
    "marketplace order": lambda: f"Your order {digits(3)}-{digits(7)}-{digits(7)} is late.",
    "tracking number": lambda: f"Tracking: 1Z{digits(16)} or 9400 {card('1', 16, ' ')} 00",
    "16-digit id": lambda: json.dumps({"transaction_id": digits(16)}),
    "part number": lambda: f"Use part {digits(3)}-{digits(3)}-{digits(4)} for that model.",
    "time": lambda: (
        f"At 2026-0{chance.randrange(1, 10)}-14T09:{digits(2)}:00+02:00 (17{digits(11)})"
    ),
    "price": lambda: f"The total is $1,{digits(3)}.{digits(2)}, or 1 {digits(3)} {digits(3)} yen.",
    "measurements": lambda: " ".join(digits(chance.randrange(2, 5)) for _ in range(8)),
    "UUID": lambda: f"Request {uuid.UUID(hexadecimal(32))} failed.",
    "hash": lambda: f"commit {hexadecimal(40)}\nsha256:{hexadecimal(64)}",
    "address of a machine": lambda: ".".join(str(chance.randrange(256)) for _ in range(4)),
    "package": lambda: f"npm i @scope/ui@{digits(1)}.{digits(2)}.0 && docker pull app@sha256:ab",
    "shell prompt": lambda: f"deploy@{chance.choice(['web-1', 'db.internal'])}:~$ ls",
    "ISBN": lambda: f"ISBN 978-{digits(1)}-{digits(3)}-{digits(5)}-{digits(1)}",
    "code": lambda: chance.choice(
        [
            "token = self.tokenizer.next_token()",
            "def login(user, password: Optional[str] = None):",
            "password = hashed_password_v2",
            'headers = {"Authorization": f"Bearer {token}"}',
        ]
    ),
    "advice": lambda: chance.choice(
        [
            "Your password is case-sensitive and needs 12 characters.",
            "Set api_key=YOUR_API_KEY_HERE in the file.",
            "Call us between 9:00 and 17:30 on weekdays.",
            "The token is expired. Request another from the dashboard.",
        ]
    ),
    "19-digit id": lambda: f"Message {chance.randrange(10**18, 2**63)} was deleted.",
    "at and dot": lambda: chance.choice(
        [
            "You can find the form at returns dot example.",
            "We compute Q2 at each dot product.",
            "The polka dot dress is back at store 12.",
            "感谢@客服小王.已经解决了",
            "Thanks @sam.lee, see you at 5.",
        ]
    ),
    "page token": lambda: json.dumps({"next_page_token": drawn(24)}),
}


def is_found(detector: Detector, word: str, value: str, setting: Callable[[str, str], str]) -> bool:
    text = setting(word, value)
    spelled = value if value in text else json.dumps(value)[1:-1]
    start = text.index(spelled)
    covered = {at for find in detector.find(text) for at in range(find.start, find.end)}
    return all(start + at in covered for at, letter in enumerate(spelled) if letter.isalnum())


def main() -> None:
    detector, missed = Detector(Patterns()), defaultdict(Counter)
    for kind, forms in VALUES.items():
        for form, make in forms.items():
            for number in range(EACH):
                setting = SETTINGS[number % len(SETTINGS)]
                is_missed = not is_found(detector, chance.choice(WORDS[kind]), make(), setting)
                missed[kind][form] += is_missed
        report(f"{kind}, missed", missed[kind])
    found = {
        f: sum(bool(detector.find(make())) for _ in range(EACH)) for f, make in HARMLESS.items()
    }
    report("harmless, with a find", Counter(found))


def report(title: str, counts: Counter[str]) -> None:
    print(f"{title}: {counts.total()} of {len(counts) * EACH}")
    for form, count in counts.items():
        print(f"    {form}: {count} of {EACH}")


if __name__ == "__main__":
    main()
