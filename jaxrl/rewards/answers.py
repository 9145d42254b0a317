"""Finding the one final answer in a text, and reading plain numbers exactly."""

import re
from decimal import Decimal
from fractions import Fraction
from numbers import Real
from typing import Any

MAX_ANSWER = 1000  # characters; it also bounds the work of every pattern below

_BOX = re.compile(r"\\(?:boxed|fbox|framebox)(?![a-zA-Z])\s*")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_JOINER = re.compile(r"(?:[\s$,]|\\[()\[\], ]|\\q?quad|\\text\{|\}|and|or)*+")
_ANSWER_IS = re.compile(r"\banswer\b[* ]*+(?:is\b|:)[*:\s]*+", re.IGNORECASE)
_CALCULATOR = re.compile(r"<<[^<>]*+>>")  # GSM8K writes 9 * 2 = <<9*2=18>>18
_NAME = r"(?:sqrt|pi|sin|cos|tan|log|ln|exp|and|or)"
# A stretch of mathematics in prose. It ends at a word or at the end of a sentence.
_FORMULA = re.compile(
    rf"""(?:
        \$\$[^$]{{1,{MAX_ANSWER}}}+\$\$ | \$(?!\s)[^$\n]{{1,{MAX_ANSWER}}}+(?<![\s\\])\$(?!\d)
      | \\\((?:(?!\\[()]).)*+\\\) | \\\[(?:(?!\\[\[\]])[\s\S])*+\\\]
      | \\(?:text[a-z]*|math[a-z]+|mbox|begin|end)\{{[^{{}}]*+\}} | \\[a-zA-Z]++ | \\[^a-zA-Z\n]
      | [0-9][0-9a-zA-Z]*+ | [.:](?=[0-9]) | \b{_NAME}(?![a-zA-Z])
      | (?<![a-zA-Z'\u2019])(?![aAI]\ [\w$])[a-zA-Z](?![a-zA-Z'\u2019])
      | [-+*/^_=<>()\[\]{{}}|&,%$\u00b0\u00b1\u00b2\u00b3\u00d7\u00f7\u03c0\u2212\u221a\u221e]
      | (?<![0-9])\ | \ (?!\()
    )++""",
    re.VERBOSE,
)
_LOOSE_ENDS = re.compile(r"^(?:[\s,]|and\b|or\b|- )+|(?:[\s,(-]|\band|\bor)++$")
_DECORATION = re.compile(
    r"\\?[$\u00a3\u20ac]|(?<!\\)\\[()\[\]]|\\!\s*|(?<![\w)}])\*\*|\*\*(?![\w({-])|\\displaystyle"
)
_WRAPPED = re.compile(r"\\(?:text|textbf|mathbf|mathrm)\s*\{([^a-zA-Z{}]*)\}")
_SEVERAL_STATEMENTS = re.compile(r"[;<>!]|,(?![0-9]{3})|\b(?:or|and)\b")
_DECIMAL = r"(?:(?:[1-9][0-9]{0,2}(?:,[0-9]{3})+|[0-9]+)(?:\.[0-9]+)?|\.[0-9]+)(?:[eE][-+]?[0-9]{1,3})?"
_PLAIN = re.compile(
    rf"(?P<sign>[-+]?)\s*(?:(?P<top>{_DECIMAL})(?:\s*/\s*(?P<bottom>{_DECIMAL}))?"
    r"|\\[dt]?frac\{(?P<over>-?[0-9]+)\}\{(?P<under>[0-9]+)\})\s*(?P<percent>\\?%)?"
)


def gold_text(gold: Any) -> str:
    """The gold as text, without a worked solution before `####`. Empty if there is none."""
    if isinstance(gold, str):
        return gold.rpartition("####")[2].strip()
    return str(gold) if isinstance(gold, Real | Decimal) and gold == gold else ""


def math_gold(gold: Any) -> str:
    """The gold as a formula. A worked solution stands for its last box."""
    text = gold_text(gold)
    if is_plain(text):
        return text
    return _tidy(_boxed(text) if _BOX.search(text) else text)


def final_answer(completion: str) -> str:
    """The one answer that a completion gives, or "". The first rule that applies decides."""
    text = completion.rpartition("</think>")[2].partition("<think>")[0].strip()
    if _BOX.search(text):
        return _tidy(_boxed(text))
    text = tagged(text).strip()
    if stated := _after_hashes(text) or _after_answer_is(text):
        return _tidy(_first_formula(stated))
    stretches = _FORMULA.findall(_CALCULATOR.sub("", text))
    formulas = [formula for formula in stretches if re.search("[0-9]", formula)]
    return _tidy(_trim(formulas[-1]) if formulas else text)


def tagged(text: str) -> str:
    """What the last `<answer>` holds if it is closed, or else the whole text."""
    _, opened, rest = text.rpartition("<answer>")
    return rest.partition("</answer>")[0] if opened and "</answer>" in rest else text


def is_plain(text: str) -> bool:
    return _PLAIN.fullmatch(text) is not None


def same_number(gold: str, answer: str) -> bool | None:
    """Whether two plain numbers are equal. None if either needs algebra."""
    working, _, result = answer.rpartition("=")
    if _SEVERAL_STATEMENTS.search(working):
        return None
    left, right = _PLAIN.fullmatch(gold), _PLAIN.fullmatch(result.strip())
    if not left or not right:
        return None
    try:
        a, b = _value(left), _value(right)
    except ZeroDivisionError:
        return False
    if bool(left["percent"]) == bool(right["percent"]):
        return a == b
    return a == b or (a == 100 * b if left["percent"] else b == 100 * a)


def _value(match: re.Match[str]) -> Fraction:
    parts = match["top"] or match["over"], match["bottom"] or match["under"] or "1"
    top, bottom = (Fraction(Decimal(part.replace(",", ""))) for part in parts)
    return (-top if match["sign"] == "-" else top) / bottom


def _boxed(text: str) -> str:
    """The last box. Boxes joined by a comma, "and" or "or" form one list, so hedging is wrong."""
    contents: list[str] = []
    following = len(text)
    for box in reversed(list(_BOX.finditer(text))):
        content, end = _argument(text, box.end(), following)
        if contents and not (content and _JOINER.fullmatch(text, end, following)):
            break
        contents.append(content)
        following = box.start()
    return ", ".join(dict.fromkeys(reversed(contents))) if contents[0] else ""


def _argument(text: str, start: int, limit: int) -> tuple[str, int]:
    """The argument of a LaTeX command and where it ends. Empty if its brace never closes."""
    if not text.startswith("{", start):
        bare = re.compile(r"[^\s$]*").match(text, start, limit)
        return (bare[0], bare.end()) if bare else ("", start)
    depth = 0
    for brace in _BRACE.finditer(text, start, limit):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return text[start + 1 : brace.start()].strip(), brace.end()
    return "", start


def _after_hashes(text: str) -> str:
    _, hashes, rest = text.rpartition("####")
    line, _, below = rest.strip().partition("\n")
    # Words with more text below them are a Markdown heading.
    return line if hashes and (not below or is_plain(_tidy(line))) else ""


def _after_answer_is(text: str) -> str:
    *before, rest = _ANSWER_IS.split(text)
    return rest if before else ""


def _first_formula(text: str) -> str:
    """The first formula on the first line; failing that its first sentence, for an answer in words."""
    line = text.partition("\n")[0][:MAX_ANSWER]
    for match in _FORMULA.finditer(text):
        if match.start() >= len(line):
            break
        if re.search(r"[\w\u03c0\u221e]", formula := _trim(match[0])):
            return formula
    return line.partition(". ")[0]


def _trim(formula: str) -> str:
    """Drops the punctuation that belongs to the prose around a formula."""
    if len(formula) > MAX_ANSWER:
        return ""
    formula = _LOOSE_ENDS.sub("", formula)
    unclosed = sum(map(formula.count, "([")) - sum(map(formula.count, ")]"))
    if unclosed:
        return formula.removeprefix("(") if unclosed > 0 else formula.removesuffix(")")
    return formula


def _tidy(answer: str) -> str:
    """Drops what changes only the look: bold, currency signs, delimiters and digit separators."""
    if len(answer) > MAX_ANSWER:
        return ""
    answer = _WRAPPED.sub(r"\1", _DECORATION.sub("", answer)).replace("\u2212", "-").replace("{,}", ",")
    answer = re.sub(r"(?<=[0-9])(?:\\,| )(?=[0-9]{3}(?![0-9]))", ",", answer)
    return answer.strip("* \t\r\n").removesuffix(".").strip()
