import json
import random
from collections import Counter

import pytest

from weightline.ml.data.cleaning.redaction import fit_to_show, redacted, redacted_text

# In parts, so that scanners of repositories don't take them for real ones.
HUB_TOKEN, AWS_KEY = "hf_" + "aB3" * 12, "AKIA" + "Q7RT" * 4
PEM = (
    "-----BEGIN RSA PRIVATE "
    + "KEY-----\n"
    + "MIIEow" * 10
    + "\nAb==\n-----END RSA PRIVATE KEY-----"
)
PERSONAL = {
    "EMAIL": ["ann@example.com", "jürgen.o'neil+x@mail.example.co.uk"],
    "PHONE": [
        *("+1 415 555 2671", "+14155552671", "(415) 555-2671", "415-555-2671", "415.555.2671"),
        *("1-800-555-0199", "+44 (0)20 7946 0958", "020 7946 0958", "+49 30 901820"),
        *("01.23.45.67.89", "06 12 34 56 78", "090-1234-5678", "555-123-4567"),
    ],
    "IP": ["203.0.113.7", "192.168.1.20", "10.0.0.1", "2001:db8::8a2e:370:7334"],
    "KEY": [HUB_TOKEN, AWS_KEY, PEM, "sk-proj-" + "a1B2" * 8, "eyJhbGciOiJI.eyJzdWIiOiIx.c2ln"],
}
HARMLESS = [
    *("48/2 = <<48/2=24>>24", "900-200-1000=-300", "5 + 1000000000", "3+14155552671", "12 345 678"),
    *("$1,234,567.89", "1.234.567.890", "3.14159265358979", "0.1234567890", "+37.774929512"),
    *("2024-01-15", "2024-01-15 10:30:00", "01.02.2023 10", "15/01/2024", "1914-1918", "12:30:45"),
    *("ISBN 978-0-306-40615-7", "0-306-40615-2", "02134-1234", "1700000000", "200 300 4000"),
    *("v1.22.3.4", "version 10.0.19.1", "torch==2.13.0.1", "Chrome/120.0.0.0", "1.2.3.4", "1.2.3"),
    *("1.3.6.1.4.1", "127.0.0.1", "255.255.255.0", "a[2000::2]", "std::vector", "01 02 03 04 05"),
    *("logo@2x.png", "react@18.2.0", "git@github.com:a/b", "x@self.weight", "@ann", "5@$2.50"),
    *("password: required", "The secret is patience.", "api_key = os.environ['API_KEY']"),
    *("eos_token='<|im_end|>'", "key=sha256sum", "sk-learn", "Phone: 1000-200=800"),
    "123e4567-e89b-12d3-a456-426614174000",
]


def hidden(text):
    return redacted_text(text, Counter())


def test_each_kind_is_replaced_whole_wherever_it_stands():
    around = [("", ""), ("Use ", "."), ("(", ")"), ("a\n", ", b"), ("请联系", "谢谢"), ('"', '"')]
    for kind, values in PERSONAL.items():
        for value in values:
            for before, after in around:
                assert hidden(before + value + after) == f"{before}[{kind}]{after}"


def test_numbers_dates_versions_and_code_stay():
    for text in HARMLESS:
        assert hidden(f"So {text} it is.") == f"So {text} it is."


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Call me at 5552671.", "Call me at [PHONE]."),
        ("Tel: 901820 55", "Tel: [PHONE]"),
        ("415-555-2671 415-555-2672", "[PHONE] [PHONE]"),
        ("Call 415-555-2671 24 hours a day", "Call [PHONE] 24 hours a day"),
        ("In 2020 415-555-2671 was ours", "In 2020 [PHONE] was ours"),
        ("The DNS server is 8.8.8.8", "The DNS server is [IP]"),
        ("http://203.0.113.7:80/a", "http://[IP]:80/a"),
        ("postgres://ann:pw1@db.example.com/a", "postgres://ann:[KEY]@db.example.com/a"),
        ("My password is hunter22.", "My password is [KEY]."),
        ("DB_PASSWORD='letmein'", "DB_PASSWORD='[KEY]'"),
        ("--api-key 0a1b2c3d4e", "--api-key [KEY]"),
        ("Bearer 0a1b2c3d4e5f6a7b8c9d", "Bearer [KEY]"),
    ],
)
def test_the_words_around_it_tell_what_its_form_does_not(text, expected):
    assert hidden(text) == expected


def test_nested_fields_are_redacted_and_json_within_text_stays_json():
    def row(email, phone, key):
        arguments = {"to": f"Hi,\n{email}", "phone": phone, "password": key, "count": 4155552671}
        calls = [{"arguments": arguments}, {"arguments": json.dumps(arguments)}]
        return {"messages": [{"tool_calls": calls}], "by": {email: 1}, "raw": email.encode()}

    counts = Counter()
    given, expected = (
        row("ann@example.com", 4155552671, "letmein"),
        row("[EMAIL]", "[PHONE]", "[KEY]"),
    )

    assert redacted(given, counts) == expected
    assert sorted(counts.values()) == [2, 2, 4]
    assert redacted(json.dumps(given["messages"]), counts) == json.dumps(expected["messages"])


def test_nothing_personal_is_left_among_other_text():
    chance = random.Random(0)
    personal = [value for values in PERSONAL.values() for value in values]
    for _ in range(200):
        parts = chance.sample(personal, 3) + chance.sample(HARMLESS, 3)
        chance.shuffle(parts)
        text = " and ".join(parts)
        for form in (hidden(text), json.loads(hidden(json.dumps(text, ensure_ascii=False)))):
            assert [part for part in parts if part in form] == [p for p in parts if p in HARMLESS]
            assert hidden(form) == form


def test_an_excerpt_holds_no_part_of_a_secret_that_its_end_cuts(monkeypatch):
    monkeypatch.setenv("SHOP_TOKEN", "plain-words-only")

    assert fit_to_show(f"plain-words-only\nis {HUB_TOKEN}", 20) == "*** is [KEY]"
    assert fit_to_show("word " * 9, 10) == "word word…"
