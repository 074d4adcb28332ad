"""A small data-to-text task, made up on the spot: from a weather record to a sentence."""

import random
from typing import Any

TOWNS = ["Lisbon", "Oslo", "Dublin", "Madrid", "Vienna", "Boston", "Sydney", "Toronto", "Cairo"]
DAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"]
SKIES = {"sun": "sunny", "rain": "rainy", "cloud": "cloudy", "fog": "foggy"}
WINDS = {"low": "a light breeze", "high": "a strong wind"}
TEMPLATES = [
    "On {day} it will be {sky} in {town}, with {wind} and a high of {degrees} degrees.",
    "{town} can expect a {sky} {day}, with {wind} and up to {degrees} degrees.",
    "{day} will be {sky} in {town}. There will be {wind}, and it will reach {degrees} degrees.",
]


def make_examples(count: int, seed: int) -> list[dict[str, Any]]:
    rng = random.Random(seed)
    examples = []
    for _ in range(count):
        town, day, degrees = rng.choice(TOWNS), rng.choice(DAYS), rng.randint(2, 35)
        sky, wind = rng.choice(list(SKIES)), rng.choice(list(WINDS))
        words = {"town": town, "day": day, "degrees": degrees}
        references = [t.format(**words, sky=SKIES[sky], wind=WINDS[wind]) for t in TEMPLATES]
        source = f"town: {town} | day: {day} | sky: {sky} | wind: {wind} | max: {degrees}"
        examples.append({"source": source, "references": references, "group": sky})
    return examples
