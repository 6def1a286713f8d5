"""The keys that hold words for the model, which often have LaTeX in them."""

import re

from nemo_rl_mg.config.schema import Data
from nemo_rl_mg.errors import InputError

PROSE_KEYS = (
    "data.prompt_template",
    "data.system_prompt",
    "data.chat_template",
    "data.chat_template_options",
    "generation.stop",
)
QUOTING = "In single quotes or a | block, YAML leaves backslashes and braces alone."

# Between double quotes, YAML reads the \b of \boxed as a backspace. So does Python.
ESCAPES = {"\a": "a", "\b": "b", "\x1b": "e", "\f": "f", "\v": "v", "\u2028": "L", "\u2029": "P"}
ESCAPES |= {"\t": "t", "\n": "n", "\r": "r"}
# A tab or a line break may be meant, so after one only a command that is no word of its own counts.
LOST_COMMAND = re.compile(
    r"[\a\x08\x1b\f\v][a-z]+|\u2028(ambda|eft\w*)|\u2029[hs]?i\b"
    r"|\t(ext[a-z]*(?=\{)|frac|imes\b|heta\b)|\n(eq|abla)\b|\r(ight[a-z]*|angle|floor|ceil|ho)\b"
)


def check_backslashes(data: Data) -> None:
    for key, text in (("data.prompt_template", data.prompt_template), ("data.system_prompt", data.system_prompt)):
        lost = LOST_COMMAND.search(text or "")
        if lost:
            escape = f"\\{ESCAPES[lost[0][0]]}"
            raise InputError(
                f"{key}: the {escape} of {escape}{lost[0][1:]:.40} has become a control character, "
                f"as it does between double quotes. {QUOTING}"
            )
