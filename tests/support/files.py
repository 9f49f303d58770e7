"""Writes and reads the tests' data files."""

import json


def write_lines(path, rows):
    lines = (row if isinstance(row, str) else json.dumps(row, ensure_ascii=False) for row in rows)
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    return path


def read_lines(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def questions(count):
    return [
        {
            "id": f"q{number}",
            "question": f"Who is number {number}?",
            "context": f"Number {number} is {['Ann', 'Bob', 'Cyd'][number % 3]}." + " More." * (number % 4),
            "answers": [["Ann", "Bob", "Cyd"][number % 3]],
        }
        for number in range(count)
    ]
