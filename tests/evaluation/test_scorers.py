import json
from fractions import Fraction

import pytest

from lexp.evaluation.scorers import exact_match, final_number, last_number, scorer_name


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("3 + 4 = 7\n#### 7", 7),
        ("#### 1,234,567", 1234567),
        ("#### 18\n\nQuestion: Ann has 5", 18),
        ("#### 3\nThe answer is: 4 apples, not 5.", 4),
        ("So she has 12.", 12),
        ("It costs $1,200.50.", "1200.5"),
        ("#### -$5", -5),
        ("#### $-5", -5),
        ("#### € 7", 7),
        ("#### \u22123", -3),
        ("#### +3", 3),
        ("10-3", 3),
        ("x = 10 - 3", 3),
        ("the sizes 1,2,3", 3),
        ("#### .5", "1/2"),
        ("#### 007", 7),
        ("#### 3/4", "3/4"),
        ("#### -1 1/2", "-3/2"),
        (r"The answer is: -\frac{2}{3}", "-2/3"),
        (r"$\boxed{2\dfrac{1}{4}}$", "9/4"),
        (r"\boxed{1{,}000}", 1000),
        ("#### 25%", 25),
        ("#### 1/0", None),
        ("It is 5. The answer is unknown", None),
        ("", None),
        ("9" * 5000, None),
    ],
)
def test_the_final_number(text, number):
    assert last_number(text) == (number and Fraction(number))


def test_scoring():
    assert final_number("The answer is $0.50", "#### 1/2")
    assert not final_number("#### 51", "#### 5")
    assert not final_number("no idea", "none either")
    assert exact_match(" Paris\n", "Paris")
    assert not exact_match("paris", "Paris")


def test_auto_takes_numbers_only_where_they_are_the_answer():
    assert scorer_name("auto", ["so #### 4", " 17"]) == "final_number"
    assert scorer_name("auto", ["Apollo 11", "Paris"]) == "exact_match"


def test_every_gsm8k_reference(public_data):
    for line in (public_data / "gsm8k" / "test.jsonl").read_text().splitlines():
        answer = json.loads(line)["answer"]
        assert last_number(answer) == int(answer.rpartition("####")[2].replace(",", ""))
