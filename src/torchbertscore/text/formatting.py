"""What a chat model puts around its content: Markdown's marks, and polite openings and closings.

A Markdown parser would take the backticks and indents of plain prose for code, and miss a list on
one line. A change here can change what counts as a claim, and so needs a new formula version.
"""

import re

_BREAK = "\n\n"  # ends a sentence, which a single newline need not

# A header, a rule, and then the rows, which are the group.
_TABLE = re.compile(
    r"^(?=.*\|).*\n(?=.*\|)(?=.*-)[ \t\r|:-]+$((?:\n(?=.*\|).*)*)",
    re.MULTILINE,
)
# A rule or a code fence. A far longer line of such marks is a loop, and stays.
_RULE = re.compile(r"^[ \t]*(?:[-=_*+|: \u2500-\u257f]{3,200}|```[\w+-]*)[ \r]*$", re.MULTILINE)
# Three ways to write a heading, each with a group for its words. A full stop makes it a sentence.
_HEADING = re.compile(
    r"^[ \t]*#{1,6} (.*)|^[ \t]*\*\*([^*\n]+)\*\*:?[ \r]*$|(?:\A|(?<=\n\n))(.+)\n[=-]{3,}[ \r]*$",
    re.MULTILINE,
)
# A heading in bold, with a whole sentence after it on the same line.
_RUN_IN_HEADING = re.compile(
    r"(?:^|(?<=[-*+.)] ))\*\*[^*\n]{1,60}(?::\*\*|\*\*:) (?=[A-Z]\S*(?: \S+){3})", re.MULTILINE
)
_BULLET = re.compile(
    r"^[ \t]*(?:[-*+\u2013\u2014](?: \[[ xX]\])?[ \t]|>+ (?!\d)|\(?(?:[a-z]|[ivx]{2,4})[.)] )"
    r"|(?:^|(?<= ))[\u2022\u25aa\u25cf\u25e6\u30fb]|(?<=[.!?:]) [-*](?= [A-Z])",
    re.MULTILINE,
)
_END_OF_LEAD_IN = re.compile(r"(?<=[:\uff1a])[ \r]*\n")
# A list's number, at the start of a line or of a sentence, or the first one after a colon.
_NUMBER = re.compile(
    r"(?:^[ \t]*|(?<=[.!?;] )|(?<=[\u3002\uff1a\uff1b])|(?<=: )(?=\(?1[.)] .{0,500} \(?2[.)] ))"
    r"[(\uff08]?(\d{1,3})(?:[.)][ \t]|[\u3001\uff09]|\.(?=[\u2e80-\u9fff]))(?=[ \t]*\S)",
    re.MULTILINE,
)
# Emphasis, code and links, each with a group for its words.
_INLINE = re.compile(
    r"(?<![A-Za-z0-9*`])(?:\*{1,3}(?! )([^*\n]+)(?<! )\*{1,3}|`(?! )([^`\n]+)(?<! )`)"
    r"(?![A-Za-z0-9*`])|\[([^][\n]+)\]\(https?://[^()\s]+\)"
)

_ASSENT = (
    "sure(?: thing)?|certainly|of course|absolutely|okay|ok|alright|all right|no problem|got it|"
    "hello|hi(?: there)?|(?:that'?s a )?(?:great|good) question|gerne?|klar|natürlich|bien sûr|"
    "claro|por supuesto|certo|certamente|конечно|好的|当然(?:可以)?|没问题|もちろん(?:です)?"
)
_ANSWER = (
    "summary|answer|response|translation|overview|recap|version|list|breakdown|points|takeaways|"
    "facts|highlights|sentences|zusammenfassung|résumé|resumen|riassunto|resumo"
)
# Each of these stands at the start of a sentence, and what follows it may be a claim.
_COURTESY = re.compile(
    rf"(?:¡?(?:{_ASSENT}) ?(?:[!.,\u3002\uff01\uff0c]|$)\s*"
    r"|(?:here(?:['\u2019]s| is| are)|below (?:is|are)|hier (?:ist|sind)|voici|aquí|ecco|вот)\b"
    rf"(?:[^:]{{0,80}}:(?!\d)|[^:]{{0,40}}\b(?:{_ANSWER})\b[^:,]{{0,60}}$)\s*"
    r"|以下是[^:\uff1a]{0,40}[:\uff1a]\s*"
    rf"|(?:in )?(?:summary|short|conclusion|answer|tl;?dr):\s*"
    rf"|[^:]{{0,80}}\b(?:{_ANSWER}|follows|following)\b[^:]{{0,40}}:$"
    r"|(?:\S{1,20} ){0,3}\S{1,20}[:\uff1a]$"
    r"|(?:(?:i )?hope (?:this|that) helps|(?:please )?let me know if|feel free to ask"
    r"|would you like me to|i(?:['\u2019]d| would| am|['\u2019]m)(?: be)? (?:happy|glad) to help).*"
    r")+",
    re.IGNORECASE,
)


def without_formatting(text: str, headings: bool = True) -> str:
    """The text's words, with each heading, list item and table row as a paragraph of its own."""

    def heading(found: re.Match[str]) -> str:
        words = _words(found).strip()
        is_kept = headings or words.endswith((".", "\u3002"))
        return _BREAK + (words if is_kept else "") + _BREAK

    if not headings:
        text = _RUN_IN_HEADING.sub("", text)
    text = _TABLE.sub(lambda table: _BREAK.join(["", *map(", ".join, _rows(table)), ""]), text)
    text = _RULE.sub(_BREAK, _HEADING.sub(heading, text))
    text = _BULLET.sub(_BREAK, _INLINE.sub(_words, text))
    text = _END_OF_LEAD_IN.sub(_BREAK, text)
    numbers = _NUMBER.findall(text)
    if len(numbers) > 1 or numbers == ["1"]:  # a lone "3. " is more likely a date
        text = _NUMBER.sub(_BREAK, text)
    return text


def split_tables(text: str) -> tuple[str, list[tuple[str, ...]]]:
    """The text without its tables, and the cells of each of their rows."""
    return _TABLE.sub("", text), [row for table in _TABLE.finditer(text) for row in _rows(table)]


def without_courtesy(sentence: str) -> str:
    """What is left after an opening such as "Sure!" or "Here is a summary:". It may be empty."""
    found = _COURTESY.match(sentence)
    return sentence[found.end() :] if found else sentence


def _rows(table: re.Match[str]) -> list[tuple[str, ...]]:
    """Each row's cells, without a first one that only numbers the rows."""
    rows = []
    for number, line in enumerate(table[1].strip().splitlines(), 1):
        first, *others = (cell.strip() for cell in line.strip(" \t|").split("|"))
        rows.append(tuple(others if first == str(number) else [first, *others]))
    return rows


def _words(found: re.Match[str]) -> str:
    """The one group that matched."""
    return "".join(found.groups(""))
