import base64
import json
import random
import string

import pytest

from tests.support.week import card_number, letters
from tokentape.export.sensitive.detection import Detector
from tokentape.export.sensitive.patterns import Patterns
from tokentape.export.sensitive.redaction import Redactor

chance = random.Random(0)
KEY, CARD = "sk_" + "live_" + letters(chance, 24), card_number(chance)
TOKEN, AMEX = letters(chance, 32), card_number(chance, "37", 15)
LONG, MAESTRO = card_number(chance, "62", 19), card_number(chance, "6759")
AWS = "AK" + "IA" + letters(chance, 16, string.ascii_uppercase)
_LINES = "\n".join(letters(chance, 64) for _ in range(8))
PEM = "-----BEGIN {0} KEY-----\n{1}\n-----END {0} KEY-----".format("RSA PRIVATE", _LINES)


def in_fours(digits):
    return " ".join(digits[at : at + 4] for at in range(0, len(digits), 4))


@pytest.fixture(scope="module")
def redact():
    detector = Detector(Patterns(phone_regions=("us", "GB")))

    def redacted(value):
        (redactor := Redactor(detector)).learn(value)
        return redactor.redact(value)

    return redacted


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (f"The key ({KEY}).", "The key ([CREDENTIAL_1])."),
        (f"密钥：{KEY}。", "密钥：[CREDENTIAL_1]。"),
        (f"{KEY} # kingfisher:ignore", "[CREDENTIAL_1] # kingfisher:ignore"),
        (f"\0a\0b\0 {KEY}", "\0a\0b\0 [CREDENTIAL_1]"),
        (f"\ud800 {KEY}", "\ud800 [CREDENTIAL_1]"),
        (json.dumps({"pem": PEM}), '{"pem": "[CREDENTIAL_1]"}'),
        (f"Authorization: Bearer {TOKEN}", "Authorization: Bearer [CREDENTIAL_1]"),
        (f"?access_token={TOKEN}&page=2", "?access_token=[CREDENTIAL_1]&page=2"),
        (f"{AWS} {letters(chance, 40)}", "[CREDENTIAL_1] [CREDENTIAL_2]"),
        ({"api_key": TOKEN}, {"api_key": "[CREDENTIAL_1]"}),
        ("请联系ann@mail.example谢谢", "请联系[EMAIL_1]谢谢"),
        *((f"{w * 20}ann@mail.example{w}", f"{w * 20}[EMAIL_1]{w}") for w in ("ภาษา", "ᥖᥭᥰᥘ")),
        ("'ann@mail.example', Ann&#64;mail.example", "'[EMAIL_1]', [EMAIL_1]"),
        ("ann@mail\u200b.example", "[EMAIL_1]"),
        ("ann\u200e@mail.example, ann&lrm;@mail\\u200b.example", "[EMAIL_1], [EMAIL_1]"),
        ("4111 \u200e1111 \u200e1111 \u200e1111", "[CARD_1]"),
        ("Visa&lrm;4111111111111111\u200b12/26", "Visa&lrm;[CARD_1]\u200b12/26"),
        (f"key\u200e{KEY}", "key\u200e[CREDENTIAL_1]"),
        *(
            ([f"pwd: k9!xQ2zr{end}", "k9!xQ2zr"], [f"pwd: [CREDENTIAL_1]{end}", "[CREDENTIAL_1]"])
            for end in ("\u200b", ".\u200e")
        ),
        (r"pwd: k9!x\fQ2zr C:\bob@mail.example", r"pwd: [CREDENTIAL_1] C:\[EMAIL_1]"),
        (json.dumps(r"C:\frank@mail.example"), json.dumps(r"C:\[EMAIL_1]")),
        (r"\ud83d\u0061nn@mail.example", r"\ud83d[EMAIL_1]"),
        (json.dumps(f"page\f{CARD}"), json.dumps("page\f[CARD_1]")),
        (rf'Got {{"t": "a\\\f{CARD} and', r'Got {"t": "a\\\f[CARD_1] and'),
        (json.dumps([json.dumps([f"\f{CARD}"])]), json.dumps([json.dumps(["\f[CARD_1]"])])),
        (json.dumps(json.dumps("To 𠮷田@mail.example")), json.dumps(json.dumps("To [EMAIL_1]"))),
        ("สม๑ชาย๒@mail.example, ann@ร้าน๒๔.com", "[EMAIL_1], [EMAIL_2]"),
        ("ann\u0661@mail.example, 请联系12@mail.example", "[EMAIL_1], 请联系[EMAIL_2]"),
        ("(415) 555-2671 or +1 415 555 2671", "[PHONE_1] or [PHONE_1]"),
        ("请联系：用户@例子.广告", "请联系：[EMAIL_1]"),
        ("ann@mail.example으로, संपर्क@डाटा.भारत", "[EMAIL_1]으로, [EMAIL_2]"),
        ("zoe\u0308@mail.example, zo&euml;@mail.example", "[EMAIL_1], [EMAIL_1]"),
        ("?a=zo%C3%AB%40mail.example&b=ann%2540mail.example", "?a=[EMAIL_1]&b=[EMAIL_2]"),
        (r"To ann\_lee\@mail.example.", "To [EMAIL_1]."),
        ("To ann [at] mail.example or bo(AT)mail(DOT)example.", "To [EMAIL_1] or [EMAIL_2]."),
        ("My email is ann at mail dot example.", "My email is [EMAIL_1]."),
        ("Try ann dot lee at mail dot example now", "Try [EMAIL_1] now"),
        ("+14155552671x12", "[PHONE_1]x12"),
        ("415-555-2671 415-555-2672. 2 items", "[PHONE_1] [PHONE_2]. 2 items"),
        ("+1 415 555 2671, 001 415 555 2671", "[PHONE_1], [PHONE_1]"),
        (f"{in_fours(AMEX)}, {in_fours(LONG)}, {MAESTRO}", "[CARD_1], [CARD_2], [CARD_3]"),
        (f"2 {in_fours(CARD)} 12/27", "2 [CARD_1] 12/27"),
        ({"seed": int(LONG), "to": int(LONG)}, {"seed": int(LONG), "to": "[CARD_1]"}),
        ("Ring 020 7946 0958.", "Ring [PHONE_1]."),
        ("Mobile: 13812345678", "Mobile: [PHONE_1]"),
        ({"phone": 4155552671}, {"phone": "[PHONE_1]"}),
        (f"{CARD[:4]} {CARD[4:8]} {CARD[8:12]} {CARD[12:]}, 12/27", "[CARD_1], 12/27"),
        (f"{AMEX[:4]}-{AMEX[4:10]}-{AMEX[10:]}", "[CARD_1]"),
        (f'{{"card":{CARD},"n":2}}', '{"card": "[CARD_1]", "n": 2}'),
        (
            [{"text": "To ann@ma"}, {"type": "image"}, {"text": "il.example, now"}],
            [{"text": "To [EMAIL_1]"}, {"type": "image"}, {"text": ", now"}],
        ),
    ],
    ids=lambda value: "",
)
def test_a_value_is_replaced_and_the_rest_stays_as_it_was_spelled(redact, given, expected):
    assert redact(given) == expected


@pytest.mark.parametrize(
    "text",
    [
        "The password is incorrect. Reset the token: see settings.",
        'password = os.environ["DB_PASSWORD"]; api_key: ${OPENAI_API_KEY}',
        'password: \u200b${DB_PASS1}, pwd: "changeme\u200b"',
        "Visit us at shop dot com, or look at page.html. 你好@小明",
        "max_tokens: 1048576, token=[CREDENTIAL_1]",
        "git@github.com:org/repo.git logo@2x.png left-pad@1.3.0",
        "Order 4155552671 of 2026-01-05 12:30:00, from 192.168.100.200, at 1767616200000",
        f"0.{CARD} and {CARD[:-1]}{(int(CARD[-1]) + 1) % 10}",
        "commit 9f86d081884c7d659a2feaa0c55ad015a3bf4f1b, task-management-system-overview",
    ],
)
def test_what_only_looks_alike_stays(redact, text):
    assert redact(text) == text


@pytest.mark.parametrize("pattern", ["Zoë", "Zoe\u0308"])
@pytest.mark.parametrize("name", ["Zoë", "Zoe\u0308", "Zo%C3%AB", "Zo&euml;", r"Zo\u00eb"])
def test_a_pattern_finds_an_accent_however_either_spells_it(pattern, name):
    (find,) = Detector(Patterns((pattern,))).find(f"To {name}.")[:1]

    assert (find.start, find.end) == (3, 3 + len(name))


def test_a_direction_mark_ends_a_number_that_other_digits_follow():
    (find,) = Detector(Patterns()).find("\u202a+44 20 7946 0958\u202c 10:30")

    assert (find.start, find.end, find.value) == (1, 17, "2079460958")


@pytest.mark.parametrize("head", ["data:application/octet-stream", "data:", "DATA:text/plain"])
@pytest.mark.parametrize(("start", "is_searched"), [(b"\x89PNG\r\n\x1a\n.", False), (b"", True)])
def test_an_image_is_known_by_its_bytes_whatever_type_it_names(head, start, is_searched):
    redactor = Redactor(Detector(Patterns(("AB1234",))))

    redactor.learn(f"{head};base64,{base64.b64encode(start).decode()}AB1234AA")

    assert bool(redactor.counts) == is_searched


@pytest.mark.parametrize(
    ("told", "value", "placeholder"),
    [
        ("Phone: \u202a{}\u202c 10:30", "5551234567", "[PHONE_1]"),
        ("Bearer {}\u200eand", TOKEN, "[CREDENTIAL_1]"),
    ],
)
def test_a_value_that_only_a_mark_ends_is_known_where_it_recurs(redact, told, value, placeholder):
    assert redact([told.format(value), f"use {value}"])[1] == f"use {placeholder}"


def test_values_that_touch_keep_their_own_placeholders(redact):
    ann, bob = "ann@mail.example", "bob@mail.example"

    _, scores = redact([[{"text": ann}, {"text": bob}], {ann: 1, bob: 2}])

    assert scores == {"[EMAIL_1]": 1, "[EMAIL_2]": 2}


def test_a_value_that_another_covers_is_known_where_it_recurs(redact):
    parts = [{"text": "DB_PASSWORD=hunter2abc"}, {"text": f"API_TOKEN={TOKEN}"}]

    assert redact([parts, f"use {TOKEN}"])[1] == "use [CREDENTIAL_2]"


def test_the_end_of_a_value_in_a_part_of_its_own_takes_no_number(redact):
    parts = [{"text": "To ann.l"}, {"text": "ee@mail.example"}]

    assert redact([parts, "cc bob@mail.example"])[1] == "cc [EMAIL_2]"
