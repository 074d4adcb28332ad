"""A small data-to-text task, made up on the spot: from a weather record to a forecast.

The groups differ in difficulty. `today` only restates the record. `trend` has to compare two
numbers, `advice` has to know what each sky calls for, and `weekend` has to pick the better of two
days. Each fact has several wordings, so a forecast seldom matches a reference word for word.
"""

import random
from typing import Any

TOWNS = ["Lisbon", "Oslo", "Dublin", "Madrid", "Vienna", "Boston", "Sydney", "Toronto", "Cairo"]
DAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday"]
SKIES = {  # from fair to foul: words for the sky, and advice
    "sun": (["sunny", "bright", "clear"], ["wear a hat", "put on sunscreen", "find some shade"]),
    "cloud": (["cloudy", "grey", "overcast"], ["bring a jacket", "pack a sweater"]),
    "fog": (["foggy", "misty", "hazy"], ["drive slowly", "allow more time for your journey"]),
    "rain": (["rainy", "wet", "showery"], ["take an umbrella", "keep a raincoat at hand"]),
    "storm": (["stormy", "wild", "thundery"], ["stay indoors", "keep away from trees"]),
}
TEMPLATES = {
    "today": [
        "On {day} it will be {sky} in {town}, with a high of {high} degrees.",
        "{town} can expect a {sky} {day}, with up to {high} degrees.",
        "{day} will be {sky} in {town}, and it will reach {high} degrees.",
    ],
    "trend": [
        "{town} turns {change} on {day}: {gap} degrees {side} the day before, and {sky}.",
        "A {sky} {day} leaves {town} {gap} degrees {change}, at {high}.",
        "It gets {change} in {town}, by {gap} degrees, under {sky} skies on {day}.",
    ],
    "advice": [
        "If you are in {town} on {day}, {advice}: it looks {sky}.",
        "{day} is set to be {sky}, so people in {town} should {advice}.",
        "Visitors to {town} had better {advice} this {day}, as {sky} weather moves in.",
    ],
    "weekend": [
        "{better} is the day to go out in {town}, since it is {fair} and {worse} is {foul}.",
        "Plan your trip to {town} for a {fair} {better}, and avoid the {foul} {worse}.",
        "{town} has a mixed weekend: {foul} on {worse}, but pleasantly {fair} on {better}.",
    ],
}


def make_examples(count: int, seed: int) -> list[dict[str, Any]]:
    rng, groups = random.Random(seed), list(TEMPLATES)
    return [_example(groups[number % len(groups)], rng) for number in range(count)]


def _example(group: str, rng: random.Random) -> dict[str, Any]:
    town, day, sky = rng.choice(TOWNS), rng.choice(DAYS), rng.choice(list(SKIES))
    high, before = rng.sample(range(8, 30), 2)
    weekend = dict(zip(("Saturday", "Sunday"), rng.sample(list(SKIES), 2), strict=True))
    better, worse = sorted(weekend, key=lambda name: list(SKIES).index(weekend[name]))
    record = {
        "today": f"{day} | {sky} | max: {high}",
        "trend": f"{day} | {sky} | max: {high} | day before: {before}",
        "advice": f"{day} | {sky}",
        "weekend": " | ".join(f"{name}: {value}" for name, value in weekend.items()),
    }[group]
    facts = {"town": town, "day": day, "high": high, "gap": abs(high - before)}
    facts |= {"better": better, "worse": worse, "side": "above" if high > before else "below"}
    wordings = {
        "sky": SKIES[sky][0],
        "advice": SKIES[sky][1],
        "fair": SKIES[weekend[better]][0],
        "foul": SKIES[weekend[worse]][0],
        "change": ["warmer", "milder"] if high > before else ["colder", "cooler"],
    }
    references = [
        template.format(**facts, **{name: rng.choice(words) for name, words in wordings.items()})
        for template in rng.sample(TEMPLATES[group], 3)  # training uses the first
    ]
    return {"source": f"{group}: {town} | {record}", "references": references, "group": group}
