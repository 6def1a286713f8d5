"""Turns a nested cell into JSON. pandas and `datasets` write one as Python prints it, and a list may be NumPy's:

    written   [{'role': 'user', 'ids': array([1, 2], dtype=int32)}\\n {'role': None}]
    as JSON   [{"role": "user", "ids": [1, 2]}, {"role": null}]

Nothing is evaluated. Python's own parser can't take NumPy's lists, which may have no commas.
"""

import ast
import json
import re
import warnings

TOKEN = re.compile(
    r"""\s*+(?:
        (?P<text>'(?:[^'\\\n]++|\\.)*+'|"(?:[^"\\\n]++|\\.)*+")
      | (?P<number>[-+]?(?:\d++\.?\d*+(?:e[-+]?\d++)?|inf\b))
      | (?P<constant>(?:None|True|False|nan|np\.True_|np\.False_)\b)
      | (?P<wrapper>(?:array|list|np\.\w++)\()
      | (?P<dtype>,\s*+dtype=[\w'<]++)
      | (?P<opening>[\[{(])
      | (?P<closing>[\]})])
      | (?P<separator>[,:])
    )""",
    re.VERBOSE,
)
CONSTANTS = {"None": None, "nan": None, "True": True, "False": False, "np.True_": True, "np.False_": False}
BRACKETS = {"[": ("[", "]"), "(": ("[", "]"), "{": ("{", "}")}


def as_json(written: str) -> str:
    """Raises ValueError."""
    written = written.rstrip()
    pieces: list[str] = []
    closings: list[str] = []  # what each open bracket ends as. A wrapper, such as array(, leaves nothing.
    separator = ""  # that the next value needs before it
    position = 0
    while position < len(written):
        token = TOKEN.match(written, position)
        if token is None or (token["closing"] and not closings):
            raise ValueError(f"it can't be read from {written[position : position + 40].strip()!r} on")
        position = token.end()
        if token["separator"]:
            separator = token["separator"]
        elif token["wrapper"]:
            closings.append("")
        elif token["opening"]:
            opening, closing = BRACKETS[token["opening"]]
            pieces += [separator, opening]
            closings.append(closing)
            separator = ""
        elif token["closing"]:
            pieces.append(closings.pop())
            separator = ","
        elif not token["dtype"]:
            pieces += [separator, json.dumps(_scalar(token))]
            separator = ","
    return "".join(pieces)


def _scalar(token: re.Match[str]) -> object:
    if token["constant"]:
        return CONSTANTS[token["constant"]]
    if token["number"]:
        is_whole = token["number"].lstrip("-+").isdigit()
        return int(token["number"]) if is_whole else float(token["number"])
    if "\\" not in token["text"]:
        return token["text"][1:-1]
    try:
        with warnings.catch_warnings(action="error"):  # an unknown escape shows that Python did not print this
            return ast.literal_eval(token["text"])
    except SyntaxError:
        raise ValueError(f"a backslash in {token['text']:.40} is not doubled") from None
