"""The words around a value: its unit, or what it counts."""

import re
from typing import NamedTuple

from nemo_rl_mg.rewards.math.numbers import SCALES, read_number

PERCENT = "%"
# Each line is one unit's names. They are told apart, and never converted.
_NAMES = """
    % percent pct
    dollar usd \\$
    cent ¢
    euro €
    pound lb £
    yen yuan ¥ 元
    rupee rs ₹
    degree deg
    radian rad
    mm millimeter millimetre
    cm centimeter centimetre
    m meter metre
    km kilometer kilometre
    in inch inches
    ft foot feet
    yd yard
    mi mile
    mg milligram
    g gram
    kg kilogram
    oz ounce
    ml milliliter millilitre
    l liter litre
    gal gallon
    ms millisecond
    s sec second
    min minute
    h hr hour
    day
    week
    month
    yr year
    mph
    ohm
    mol mole
    am a.m
    pm p.m
"""
UNITS = {name: line.split()[0] for line in _NAMES.strip().splitlines() for name in line.split()}
# In lower case, these are variables.
SYMBOLS = {"N", "J", "W", "V", "K", "Pa", "Hz", "kN", "kJ", "kW", "kV", "kPa", "kHz", "eV", "mA"}
POWERS = {"square": "2", "sq": "2", "squared": "2", "cubic": "3", "cubed": "3"}
SHORT_WORDS = {"an", "of", "to", "on", "at", "is", "sq", "st", "nd", "rd", "th"}
# After a value, each of these makes it another.
CHANGING_WORDS = {
    *(scale + ending for scale in SCALES for ending in ("", "s", "th", "ths")),
    *("half", "halves", "third", "thirds", "fourths", "fifths", "tenths"),
    *("plus", "minus", "factorial", "not", "maybe"),
}
FUNCTIONS = {"sin", "cos", "tan", "log", "exp", "mod"}

CURRENCY = re.compile(r"(-?) ?(\\\$|[€£¥₹]) ?")
# A value ends in a digit, a bracket, \pi or a scale. The first such end that only words follow is taken.
VALUE_END = re.compile(rf"[\d}})\]]|\\pi\b|(?<= )(?:{'|'.join(SCALES)})\b")
WORD = re.compile(r" ?/? ?([ap]\.m\.?|[^\W\d_]+|[%¢€]|\\\$)\.?(?: ?\^\{?(-?\d)\}?)?", re.IGNORECASE)


class Quantity(NamedTuple):
    value: str
    unit: tuple[str, ...]  # the known ones among its words, such as ("km", "h") or ("cm^2",)


def read_quantity(text: str) -> Quantity:
    """`text` is tidy. `18 dollars a day` is 18, `2 x` keeps its variable, and `5 million` its scale."""
    currency: tuple[str, ...] = ()
    if found := CURRENCY.match(text):
        currency = (UNITS[found[2]],)
        text = found[1] + text[found.end() :]
    for end in VALUE_END.finditer(text):
        value, rest = text[: end.end()], text[end.end() :]
        unit = _read_unit(rest)
        if unit is not None and not _goes_on_with_variables(value, rest):
            return Quantity(value, tuple(dict.fromkeys(currency + unit)))
    return Quantity(text, currency)


def is_number(text: str) -> bool:
    """With or without a unit."""
    return read_number(read_quantity(text).value) is not None


def can_be_the_same(first: tuple[str, ...], second: tuple[str, ...]) -> bool:
    """One may say more than the other: `18`, `$18` and `$18 a day`."""
    return all(one == other for one, other in zip(first, second, strict=False))


def _goes_on_with_variables(value: str, rest: str) -> bool:
    r"""The h of `\pi r^2 h` is no hour, nor the m of `2 m v` a metre."""
    if not re.match(r" [A-Za-z]\b", rest):
        return False
    has_variable = re.search(r"(?<![\\A-Za-z])(?!x ?10\^|e[-+]?\d)[A-Za-z]", value) is not None
    return has_variable or re.match(r" [a-z] [b-z]\b", rest) is not None


def _read_unit(text: str) -> tuple[str, ...] | None:
    """None unless all of it is words."""
    unit: list[str] = []
    power = None
    position = 0
    while position < len(text):
        found = WORD.match(text, position)
        if not found:
            return None
        word = found[1].lower().rstrip(".")
        name = UNITS.get(word) or (UNITS.get(word.removesuffix("s")) if len(word) > 2 else None)
        if found[1] in SYMBOLS:
            name = found[1]
        if position == 0 and not _can_follow_a_value(word, is_known=name is not None, is_joined=text[0] != " "):
            return None
        if word in ("squared", "cubed") and unit:
            unit[-1] += f"^{POWERS[word]}"
        elif word in POWERS:
            power = POWERS[word]
        elif name and (word != "in" or found.end() == len(text)):  # not that of `in all`
            power = found[2] or power
            unit.append(f"{name}^{power}" if power else name)
            power = None
        position = found.end()
    return tuple(unit)


def _can_follow_a_value(word: str, is_known: bool, is_joined: bool) -> bool:
    """Other letters are variables, as in `5m` and `2 xy`."""
    if word in FUNCTIONS or word in CHANGING_WORDS or word in ("squared", "cubed"):
        return False
    if not (word.isascii() and word.isalpha()):
        return is_known or not re.search("[α-ω]", word)
    if is_joined:
        return len(word) > 1 and (is_known or word in ("st", "nd", "rd", "th"))
    return is_known or len(word) > 2 or word in SHORT_WORDS
