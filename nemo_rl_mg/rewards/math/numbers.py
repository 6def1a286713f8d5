"""Numbers as people write them, read exactly."""

import re
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple

from nemo_rl_mg.rewards.math.notation import GROUPED

DECIMAL = rf"(?:(?:{GROUPED}|\d+)(?:\.\d+)?|\.\d+)"
SCALES = {
    "hundred": 100,
    "thousand": 10**3,
    "million": 10**6,
    "billion": 10**9,
    "trillion": 10**12,
    "lakh": 10**5,
    "crore": 10**7,
    "万": 10**4,
    "亿": 10**8,
}
LARGEST_EXPONENT_DIGITS = 4
FEWEST_PLACES = 6  # of a decimal that may stand for a value which never ends
FEWEST_DIGITS = 4  # significant ones, of the same

_EXPONENT = rf"[-+]?\d{{1,{LARGEST_EXPONENT_DIGITS}}}"
SCIENTIFIC = re.compile(rf"({DECIMAL})(?:[eE]({_EXPONENT})| ?(?:\\times|\\cdot|[x*]) ?10\^[{{(]?({_EXPONENT})[}})]?)?")
FRACTIONS = (
    re.compile(rf"(?:(\d+) )?({DECIMAL}) ?/ ?(-?{DECIMAL})"),
    re.compile(rf"(\d+)? ?\\frac ?(\d|\{{ ?-?{DECIMAL} ?\}}) ?(\d|\{{ ?-?{DECIMAL} ?\}})"),
)
REPEATING = re.compile(r"(\d*)\.(\d*)\\(?:overline|bar)\{(\d+)\}")


class Number(NamedTuple):
    value: Fraction
    last_place: Fraction | None = None  # 1/100 for 2.50. None if it has no decimal point, and so is exact.


def read_number(text: str) -> Number | None:
    """`text` is tidy, and has no unit."""
    sign = -1 if text.startswith("-") else 1
    text = re.sub(r"^[-+] ?", "", text)
    text = re.sub(r"^0,(?=\d+$)", "0.", text)  # no thousands follow a zero, so this is a decimal comma
    if re.fullmatch(r"[1-9]\d{0,2}(?: \d{3})+(?:\.\d+)?", text):
        text = text.replace(" ", "")
    rest, _, last_word = text.rpartition(" ")
    scale = SCALES.get(last_word.lower(), 1)
    number = _read_unsigned(text if scale == 1 else rest)
    if number is None:
        return None
    return Number(sign * scale * number.value, None if number.last_place is None else scale * number.last_place)


def are_close(first: Number, second: Number) -> bool:
    """A decimal may have been rounded. Whole numbers and fractions are exact, however large or small."""
    gap = abs(first.value - second.value)
    decimals = [number for number in (first, second) if number.last_place is not None]
    if not decimals:
        return gap == 0
    # Relative below 1 and absolute above, so 0.0000001 is not 0, and 1000000.5 is not 1000000.
    if gap <= min(abs(second.value), Fraction(1)) / 10**FEWEST_PLACES:
        return True
    value, last_place = decimals[0]
    assert last_place is not None
    is_precise = last_place <= Fraction(1, 10**FEWEST_PLACES) and abs(value) >= last_place * 10 ** (FEWEST_DIGITS - 1)
    return len(decimals) == 1 and is_precise and gap <= last_place / 2


def _read_unsigned(text: str) -> Number | None:
    if found := SCIENTIFIC.fullmatch(text):
        scale = Fraction(10) ** int(found[2] or found[3] or 0)
        places = len(found[1].partition(".")[2])
        return Number(_exactly(found[1]) * scale, scale / 10**places if places else None)
    if found := REPEATING.fullmatch(text):
        whole, fixed, repeated = found.groups()
        tail = Fraction(int(repeated), 10 ** len(repeated) - 1) / 10 ** len(fixed)
        return Number(_exactly(f"0{whole}.{fixed}") + tail)
    for pattern in FRACTIONS:
        if found := pattern.fullmatch(text):
            whole_part, numerator, denominator = (_exactly(part or "0") for part in found.groups())
            return Number(whole_part + numerator / denominator) if denominator else None
    return None


def _exactly(decimal: str) -> Fraction:
    return Fraction(Decimal(decimal.strip("{ }").replace(",", "")))
