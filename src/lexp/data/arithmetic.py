"""Short, seeded word problems, answered in GSM8K's form."""

import random
from collections.abc import Callable, Iterator

_NAMES = ("Ana", "Ben", "Chen", "Dara", "Eli", "Fay", "Gus", "Hana", "Ivan", "Jo", "Kofi", "Lena", "Omar", "Pia")
_THINGS = ("apples", "books", "cards", "coins", "eggs", "pens", "plums", "shells", "stamps", "tickets", "toys")
_CONTAINERS = ("bags", "baskets", "boxes", "crates", "jars")

# Each returns a question and the sums that answer it, as (expression, value).
_Working = list[tuple[str, int]]
_Problem = Callable[[random.Random, str, str, str], tuple[str, _Working]]


def _gain(draw: random.Random, name: str, _: str, things: str) -> tuple[str, _Working]:
    had, more = draw.randint(2, 90), draw.randint(2, 60)
    verb = draw.choice(("buys", "finds", "gets", "wins"))
    return f"{name} has {had} {things} and {verb} {more} more. How many now?", [(f"{had} + {more}", had + more)]


def _loss(draw: random.Random, name: str, other: str, things: str) -> tuple[str, _Working]:
    left, given = draw.randint(2, 60), draw.randint(2, 40)
    question = f"{name} has {left + given} {things} and gives {given} to {other}. How many are left?"
    return question, [(f"{left + given} - {given}", left)]


def _groups(draw: random.Random, name: str, _: str, things: str) -> tuple[str, _Working]:
    count, each = draw.randint(2, 12), draw.randint(2, 25)
    question = f"{name} fills {count} {draw.choice(_CONTAINERS)} with {each} {things} each. How many {things}?"
    return question, [(f"{count} * {each}", count * each)]


def _share(draw: random.Random, name: str, _: str, things: str) -> tuple[str, _Working]:
    friends, each = draw.randint(2, 9), draw.randint(2, 25)
    question = f"{name} shares {friends * each} {things} among {friends} friends. How many does each get?"
    return question, [(f"{friends * each} / {friends}", each)]


def _change(draw: random.Random, name: str, _: str, things: str) -> tuple[str, _Working]:
    count, price = draw.randint(2, 9), draw.randint(2, 9)
    cost = count * price
    paid = draw.choice([note for note in (20, 50, 100) if note > cost])
    question = f"{name} buys {count} {things} at ${price} each and pays ${paid}. What is the change?"
    return question, [(f"{count} * {price}", cost), (f"{paid} - {cost}", paid - cost)]


def _together(draw: random.Random, name: str, other: str, things: str) -> tuple[str, _Working]:
    first, times = draw.randint(2, 30), draw.randint(2, 6)
    second = first * times
    question = f"{name} has {first} {things}. {other} has {times} times as many. How many do they have together?"
    return question, [(f"{first} * {times}", second), (f"{first} + {second}", first + second)]


_PROBLEMS: tuple[_Problem, ...] = (_gain, _loss, _groups, _share, _change, _together)


def problems(seed: int) -> Iterator[dict[str, str]]:
    """Prompts and completions, with no prompt repeated."""
    draw = random.Random(seed)
    seen: set[str] = set()
    while True:
        name, other = draw.sample(_NAMES, 2)
        question, working = draw.choice(_PROBLEMS)(draw, name, other, draw.choice(_THINGS))
        if question not in seen:
            seen.add(question)
            sums = "".join(f"{expression} = {value}\n" for expression, value in working)
            yield {"prompt": f"{question}\n", "completion": f"{sums}#### {working[-1][1]}"}
