"""Running a chat template, with each message's content in the form that the template can read."""

from typing import Any

import jinja2

from jaxmm.errors import InputError
from jaxmm.inputs.messages import Message, as_parts, as_string

_PROBE = "7305918264"  # digits, so that no filter of case or spacing changes them


class ChatTemplate:
    """Jinja text, run in transformers' sandbox. Messages reach it as data and are never evaluated.

    Args:
        source: The Jinja text.
        pretrained: The transformers tokenizer, whose special tokens the template may name.
        placeholder: The token that stands for an image, which the template may name as `image_placeholder`.
        marker: What stands for an image in a template that only reads strings.
    """

    def __init__(self, source: str, pretrained: Any, placeholder: str, marker: str) -> None:
        self.source = source
        self._pretrained = pretrained
        self._placeholder, self._marker = placeholder, marker
        self._readable_forms: dict[str, tuple[bool, bool]] = {}

    def check_syntax(self) -> None:
        try:
            self.render([{"role": "user", "content": _PROBE}])
        except InputError as error:
            if isinstance(error.__cause__, jinja2.TemplateSyntaxError):
                raise

    def render(self, messages: list[Message]) -> str:
        """The conversation's text, up to where the assistant's answer begins. Raises InputError."""
        try:
            return self._run([self._in_readable_form(message) for message in messages])
        except jinja2.TemplateSyntaxError as error:
            raise InputError(
                f"The chat template is not valid Jinja: line {error.lineno}: {error.message}"
            ) from error
        except Exception as error:  # A template can fail in any way that a Python expression can.
            raise InputError(f"The chat template failed on these messages: {error}") from error

    def _run(self, messages: list[Message]) -> str:
        return self._pretrained.apply_chat_template(
            messages,
            chat_template=self.source,
            add_generation_prompt=True,
            tokenize=False,
            image_placeholder=self._placeholder,
        )

    def _in_readable_form(self, message: Message) -> Message:
        if "content" not in message:
            return message
        reads_strings, reads_parts = self._forms(message["role"])
        if reads_strings and not reads_parts:
            return message | {"content": as_string(message["content"], self._marker)}
        if reads_parts and not reads_strings:
            return message | {"content": as_parts(message["content"])}
        return message

    def _forms(self, role: str) -> tuple[bool, bool]:
        """Whether the template reads a string, and a list of parts, in this role.

        Given the wrong one, templates drop the text or print the list's repr as often as they raise.
        """
        if role not in ("system", "assistant"):
            role = "user"
        if role not in self._readable_forms:
            self._readable_forms[role] = (self._reads(role, _PROBE), self._reads(role, as_parts(_PROBE)))
        return self._readable_forms[role]

    def _reads(self, role: str, content: Any) -> bool:
        messages = [{"role": role, "content": content}]
        if role != "user":
            user = self._in_readable_form({"role": "user", "content": "Hello"})
            messages = [*messages, user] if role == "system" else [user, *messages, user]
        try:
            text = self._run(messages)
        except Exception:
            return False
        return _PROBE in text and not any(f"{quote}{_PROBE}{quote}}}" in text for quote in "'\"")
