"""Finds what a chat template would leave out without a word: the prompt, a role's messages or an option."""

import inspect
import logging
from typing import Any

import jinja2

from nemo_rl_mg.data.template import PLACEHOLDER, QUESTION, Template, Variables
from nemo_rl_mg.errors import InputError, nearest

log = logging.getLogger(__name__)

USUAL_ROLES = ("system", "user", "assistant", "tool")


def check_own_template(tokenizer: Any, variables: Variables) -> None:
    """One that the recipe names. It may refuse a lone question, as one that needs a system message does."""
    question = [{"role": "user", "content": PLACEHOLDER}]
    try:
        text = tokenizer.apply_chat_template(question, **{"tokenize": False} | variables)
    except jinja2.TemplateSyntaxError as error:
        raise InputError(
            f"data.chat_template is not valid Jinja, at its line {error.lineno}: {error.message}"
        ) from None
    except (jinja2.TemplateError, TypeError):
        return
    if PLACEHOLDER not in text.lower():
        raise InputError("data.chat_template leaves the prompt out. It must write the `content` of its `messages`.")


def check_role(template: Template, role: str) -> None:
    """Qwen's templates, among others, skip a message whose role they don't know, such as `User` or `human`."""
    try:
        text = template.render([QUESTION, {"role": role, "content": PLACEHOLDER}], tools=None)
    except InputError:  # it will say so itself, if it refuses the real messages too
        return
    if PLACEHOLDER not in text.lower():
        raise InputError(
            f"the chat template leaves out messages with the role {role!r:.80}. Use {', '.join(USUAL_ROLES)}."
        )


def warn_of_unread_options(tokenizer: Any, variables: Variables) -> None:
    """Not a refusal, since one recipe may serve several models, of which only some think."""
    if not variables:
        return
    templates = tokenizer.chat_template
    sources = templates.values() if isinstance(templates, dict) else [templates]
    # The lexer will do, and needs none of the extensions that `transformers` parses a template with.
    names = {text for source in sources for _, kind, text in jinja2.Environment().lex(source) if kind == "name"}
    read_by_transformers = inspect.signature(tokenizer.apply_chat_template).parameters
    for name in variables:
        if name not in names and name not in read_by_transformers:
            suggestion = nearest(name, sorted(names))
            log.warning("data.chat_template_options: the chat template never reads %s.%s", name, suggestion)
