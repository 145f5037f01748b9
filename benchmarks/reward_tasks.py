"""Small model-written tasks with checkable answers, for `trainer grpo`.

python reward_tasks.py TASK FILE.jsonl
"""

import json
import random
import sys
import zlib
from collections.abc import Callable
from pathlib import Path

Row = dict[str, str]

NAMES = [
    "Anna",
    "Ben",
    "Carla",
    "David",
    "Emma",
    "Felix",
    "Grace",
    "Henry",
    "Iris",
    "Jack",
    "Karen",
    "Leo",
    "Maria",
    "Noah",
    "Olga",
    "Paul",
]
CITIES = [
    "Paris",
    "Rome",
    "Berlin",
    "Madrid",
    "Vienna",
    "London",
    "Oslo",
    "Dublin",
    "Lisbon",
    "Prague",
    "Athens",
    "Cairo",
]
THINGS = ["apples", "books", "coins", "pens", "shells", "stamps", "cards", "eggs"]


def larger(chance: random.Random) -> Row:
    first, second = chance.sample(range(10, 100), 2)
    question = f"Which number is larger, {first} or {second}?"
    return {"question": question, "answer": str(max(first, second))}


def counts(chance: random.Random) -> Row:
    name, things, numbers = (
        chance.choice(NAMES),
        chance.sample(THINGS, 3),
        chance.sample(range(2, 60), 3),
    )
    has = [f"{number} {thing}" for number, thing in zip(numbers, things, strict=True)]
    asked = chance.randrange(3)
    question = f"{name} has {has[0]}, {has[1]} and {has[2]}. How many {things[asked]} are there?"
    return {"question": question, "answer": str(numbers[asked])}


def journeys(chance: random.Random) -> Row:
    name, (start, end), asks_start = (
        chance.choice(NAMES),
        chance.sample(CITIES, 2),
        chance.random() < 0.5,
    )
    route = chance.choice([f"from {start} to {end}", f"to {end} from {start}"])
    question = (
        f"{name} flew {route}. In which city did the flight {'begin' if asks_start else 'end'}?"
    )
    return {"question": question, "answer": start if asks_start else end}


TASKS: dict[str, Callable[[random.Random], Row]] = {
    task.__name__: task for task in (larger, counts, journeys)
}


def rows_of(task: str, count: int) -> list[Row]:
    chance, rows = random.Random(task), dict[str, Row]()
    while len(rows) < count:
        row = TASKS[task](chance)
        rows[row["question"]] = row
    return list(rows.values())


def arbitrary(completion_ids: list[list[int]], **_: object) -> list[float]:
    """A reward for timing, under which no group is flat and so none is skipped."""
    return [zlib.crc32(repr(ids).encode()) / 2**32 for ids in completion_ids]


if __name__ == "__main__":
    name, path = sys.argv[1:]
    Path(path).write_text("".join(f"{json.dumps(row)}\n" for row in rows_of(name, 260)))
