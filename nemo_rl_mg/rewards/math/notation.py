"""One spelling for the many ways of writing an answer, and the parts that it has."""

import re
import unicodedata

LONGEST_ANSWER = 1000  # characters. Only text within it may meet a pattern that is slower than linear.

SYMBOLS = str.maketrans(
    {
        "−": "-",
        "–": "-",
        "⁄": "/",
        "×": r"\times ",
        "·": r"\cdot ",
        "⋅": r"\cdot ",
        "÷": r"\div ",
        "±": r"\pm ",
        "π": r"\pi ",
        "∞": r"\infty ",
        "≤": r"\le ",
        "≥": r"\ge ",
        "≠": r"\ne ",
        "≈": r"\approx ",
        "∪": r"\cup ",
        "∈": r"\in ",
        "∅": r"\emptyset ",
        "。": ".",
        "万": " 万 ",
        "亿": " 亿 ",
    }
)
SUPERSCRIPT = re.compile("[⁻⁰¹²³⁴⁵⁶⁷⁸⁹]+")
VULGAR_FRACTION = re.compile("[¼-¾⅐-⅞]")
STYLE = re.compile(r"\\(?:text(?:bf|it|rm|sf|tt|normal)?|math(?:rm|bf|it|sf)|mbox|boldsymbol|underline) ?\{([^{}]*)\}")
LOOKS = re.compile(r"\\(?:left|right|[bB]igg?[lr]?|displaystyle|bf|rm)(?![a-zA-Z])|\\!|(?<!\\)\\[()\[\]]|(?<!\\)\$")
COLOUR = re.compile(r"\\(?:text)?color ?\{\w+\}")
SPACE = re.compile(r"(?:\s|~|(?<!\\)\\[ ,;:]|\\q?quad)+")
SPELLINGS = (  # in this order
    (r"\\[dtc]frac", r"\\frac"),
    (r"\{([^{}]+)\\over(?![a-z])([^{}]+)\}", r"\\frac{\1}{\2}"),
    (r"(?:√|(?<![\\a-z])sqrt) ?(?:\(([^()]*)\)|(\d+|[a-z]))", r"\\sqrt{\1\2}"),
    (r"√", r"\\sqrt"),
    (r"(?<![\\a-zA-Z])pi\b", r"\\pi"),
    (r"\^ ?(?:\\circ|\{ ?\\circ ?\})|\\degree|°", " degrees "),
    (r"(\\(?:sin|cos|tan|cot|sec|csc)(?:\^\d)? ?[({]?) ?([\d.]+) +degrees", r"\1\\frac{\2\\pi}{180}"),
    (r"^([\d.]+) ?(?:\\Omega|Ω)$", r"\1 ohm"),
    (r"(?<=\d)\^\{ ?(st|nd|rd|th) ?\}", r"\1"),
    (r"\{,\}", ","),
    (r"\\%", "%"),
    (r"\\varnothing", r"\\emptyset"),
    (r"\\langle", "("),
    (r"\\rangle", ")"),
    (r"(?<=[\w)])\*\*(?=[\d(-])", "^"),  # Python's power. Any other pair of stars is Markdown's bold.
    (r"\*\*", ""),
    (r"(?i)^(?:the )?(?:final )?answer ?(?:is:?|:) ", ""),
    (r"^(?:about|approximately|\\sim(?![a-z])) ?(?=[-\d\\])", ""),
    (r"^negative (?=\d)", "-"),
)
SYSTEM = re.compile(r"\\begin\{(cases|aligned)\}(.*=.*)\\end\{\1\}")  # of equations
WORDS = re.compile(r"[^\W\d_]+(?:[ '][^\W\d_]+)*")
GROUPED = r"[1-9]\d{0,2}(?:,\d{3})+(?!\d)"  # by thousands
# The first alternative is there to be passed over, since its commas separate nothing.
BRACKET_OR_SEPARATOR = re.compile(
    rf"(?<![\d.])(?<!\d,){GROUPED}(?!,\d)|(?P<opening>[(\[{{])|(?P<closing>[)\]}}])|(?P<separator>[,;]|\b(?:and|or)\b)"
)


def tidy(text: str) -> str:
    r"""Without what only sets its looks: `$\left(\dfrac{1}{2}\right)\,\text{cm}$.` is `(\frac{1}{2}) cm`."""
    # These come first, since normalising would make 102 of 10², and 21/2 of 2½.
    text = SUPERSCRIPT.sub(r"^{\g<0>}", text)
    text = VULGAR_FRACTION.sub(r" \g<0>", text)
    text = unicodedata.normalize("NFKC", text).translate(SYMBOLS)
    text = SPACE.sub(" ", LOOKS.sub("", COLOUR.sub("", text)))
    while STYLE.search(text):
        text = STYLE.sub(r" \1 ", text)
    text = SPACE.sub(" ", text).strip(' *`"').rstrip(".* ")
    for pattern, spelling in SPELLINGS:
        text = re.sub(pattern, spelling, text)
    if system := SYSTEM.fullmatch(text):
        text = system[2].replace("&", "").replace("\\\\", ", ")
    text = SPACE.sub(" ", text).strip()
    if text.startswith("{"):  # braces around all of it only group
        return (inside_brackets(text) or text).strip()
    return text


def split(text: str, has_thousands: bool = True) -> list[str]:
    """At each comma, `and` and `or` outside brackets: `(1, 2), 3 or 4,000` has `(1, 2)`, `3` and `4,000`."""
    if not has_thousands:
        text = text.replace(",", ", ")
    parts = []
    start = 0
    depth = 0
    for found in BRACKET_OR_SEPARATOR.finditer(text):
        if found["opening"]:
            depth += 1
        elif found["closing"]:
            depth = max(0, depth - 1)  # the one in `D) 40` closes nothing
        elif found["separator"] and depth == 0:
            parts.append(text[start : found.start()])
            start = found.end()
    parts.append(text[start:])
    return [part.strip() for part in parts if part.strip()]


def inside_brackets(text: str) -> str | None:
    """`1, 2` for `(1, 2]`, and None for `(1)(2)`, whose first bracket closes before its end."""
    if not text.startswith(("(", "[", "{")):
        return None
    depth = 0
    for index, character in enumerate(text):
        depth += (character in "([{") - (character in ")]}")
        if depth == 0:
            return text[1:-1] if index == len(text) - 1 else None
    return None
