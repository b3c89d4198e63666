import random

import pytest

from weightline.ml.data.chat.example import Example, said
from weightline.ml.data.cleaning import summary
from weightline.ml.data.cleaning.language import Language
from weightline.ml.data.cleaning.length import MinCharacters
from weightline.ml.data.cleaning.quality import Quality
from weightline.ml.data.cleaning.step import Content
from weightline.ml.data.cleaning.tally import DroppedRow, Tally
from weightline.ml.data.readers.formats import Row

PROSE = {
    "en": "The ferry left before dawn, and most of its passengers slept until the coast came into "
    "view. A girl near the window counted gulls while her father read yesterday's paper. When they "
    "landed, the market was already busy with people who sold fish, rope and bread. Nobody had "
    "expected rain, so the few umbrellas were gone within minutes.",
    "de": "Die Fähre legte vor Sonnenaufgang ab, und die meisten Reisenden schliefen, bis Land "
    "auftauchte. Ein Mädchen zählte Möwen, während sein Vater die Zeitung von gestern las. Bei der "
    "Ankunft war der Markt schon voller Leute, die Fisch, Taue und Brot verkauften. Niemand hatte "
    "mit Regen gerechnet, deshalb waren die wenigen Schirme nach Minuten ausverkauft.",
    "zh": "渡轮在天亮前出发。大多数乘客一直睡到海岸出现。窗边的女孩数着海鸥。"
    "她的父亲读着昨天的报纸。"
    "靠岸的时候市场已经挤满了卖鱼和面包的人。谁也没有想到会下雨。仅有的几把伞很快就卖完了。"
    "他们只好躲进一家茶馆里等待天气转晴。然后沿着山路慢慢走回村子。",
}
CODE = "def mean(values):\n    total = sum(values)\n    return total / len(values)\n"
LOOP = "I am sorry, I do not know. " * 30


def document(text):
    return Content(Row("a.txt", {"text": text}), text)


def conversation(question, *answers, system="", **extra):
    prompt = [said("system", system), said("user", question)]
    example = Example(prompt, tuple([said("assistant", each)] for each in answers), extra=extra)
    return Content(Row("a.jsonl:1", {}), "\n".join([system, question, *answers]), example)


def test_padding_does_not_make_a_row_long_enough():
    reasons = [MinCharacters(3).reason_to_drop(document(each)) for each in ("abc", " ab \n")]

    assert reasons == [None, "min_characters"]


@pytest.mark.parametrize("wanted", [["en"], ["de"], ["zh"], ["de", "zh"]])
def test_only_the_wanted_languages_stay(wanted):
    for code, text in PROSE.items():
        for content in (document(text), document(text[:60]), document(text * 50)):
            assert (Language(wanted).reason_to_drop(content) is None) == (code in wanted)


def test_short_rows_code_and_system_prompts_decide_no_language():
    kept = [
        *map(document, ["OK", "12 + 30 = 42, 42 / 6 = 7, 7 * 1000 = 7000", CODE]),
        conversation("Wie berechne ich den Mittelwert?", f"```python\n# {PROSE['en']}\n{CODE}```"),
        conversation("Wann legt die Fähre ab?", "Um sechs Uhr morgens.", system=PROSE["en"]),
    ]

    assert [Language(["de"]).reason_to_drop(each) for each in kept] == [None] * len(kept)
    assert Language(["en"]).reason_to_drop(kept[-1]) == "language"


def test_prose_in_any_language_and_a_whole_book_are_of_good_quality():
    words, chance = PROSE["en"].split(), random.Random(0)
    book = " ".join(chance.choices(words, k=120_000))

    for text in (*PROSE.values(), book, f"{PROSE['en']}\n```\n{CODE * 3}```"):
        assert Quality(needs_length=True).reason_to_drop(document(text)) is None


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("Page not found", "has fewer than 50 words"),
        (LOOP, "repeats itself"),
        (PROSE["zh"][:10] * 40, "repeats itself"),
        (" ".join(str(n * 977) for n in range(1, 80)), "is mostly numbers or symbols"),
        ("\n".join(f"- {a} item{n}" for n, a in enumerate(PROSE["en"].split())), "is only a list"),
    ],
)
def test_a_poor_document_is_dropped_by_the_rule_that_it_breaks(text, reason):
    assert Quality(needs_length=True).reason_to_drop(document(text)) == f"quality: {reason}"


def test_min_characters_takes_the_place_of_the_rule_for_length():
    assert Quality(needs_length=False).reason_to_drop(document("A short note.")) is None


def test_a_conversation_is_poor_only_if_an_answer_to_learn_loops():
    rule = Quality(needs_length=True)
    kept = [
        conversation("6 * 7?", "42"),
        conversation("Hello"),
        conversation(f"What is wrong here? {LOOP}", "It loops."),
        conversation("Why?", "Because.", LOOP),
        conversation("Why?", LOOP, label=False),
    ]

    assert [rule.reason_to_drop(each) for each in kept] == [None] * len(kept)
    assert rule.reason_to_drop(conversation("Why?", LOOP)) == "quality: repeats itself"


def test_a_step_that_drops_most_rows_is_named_and_lengths_have_no_gaps():
    tally, row = Tally(read=3), DroppedRow(place="a.txt", excerpt="")
    tally.keep(20)
    tally.drop("quality: is only a list", row, 0)
    assert not list(summary.heavy_losses(tally))
    tally.drop("quality: repeats itself", row, 5)

    assert next(summary.heavy_losses(tally)).startswith("quality drops 2 of 3 rows.")
    assert list(summary.length_classes(tally)) == [
        ("0", 0, 1),
        ("4 to 7", 0, 1),
        ("8 to 15", 0, 0),
        ("16 to 31", 1, 0),
    ]
