"""Reading a section of config.json, with errors that name the setting."""

import math
from collections.abc import Collection
from typing import Any

from jaxmm.errors import CheckpointError


class Settings:
    """Each reader takes transformers' default, which applies where the setting is absent or null."""

    def __init__(self, values: Any, prefix: str = "") -> None:
        if not isinstance(values, dict):
            raise CheckpointError(f"config.json: {prefix.rstrip('.')} must be an object, not {values!r}.")
        self._values = {name: value for name, value in values.items() if value is not None}
        self._prefix = prefix

    def __contains__(self, name: str) -> bool:
        return name in self._values

    def error(self, name: str, problem: str) -> CheckpointError:
        return CheckpointError(f"config.json: {self._prefix}{name} is {self._values.get(name)!r}; {problem}.")

    def section(self, name: str) -> "Settings":
        return Settings(self._values.get(name, {}), f"{self._prefix}{name}.")

    def size(self, name: str, default: int) -> int:
        value = self._values.get(name, default)
        if type(value) is not int or value < 1:
            raise self.error(name, "it must be a positive integer")
        return value

    def number(self, name: str, default: float | None = None) -> float:
        value = self._values.get(name, default)
        if type(value) not in (int, float) or not 0 < value < math.inf:
            raise self.error(name, "it must be a positive number")
        return float(value)

    def flag(self, name: str, default: bool) -> bool:
        value = self._values.get(name, default)
        if not isinstance(value, bool):
            raise self.error(name, "it must be true or false")
        return value

    def choice(self, name: str, default: str | None, choices: Collection[str]) -> str:
        value = self._values.get(name, default)
        if not isinstance(value, str) or value not in choices:
            raise self.error(name, f"jaxmm supports {', '.join(choices)}")
        return value

    def require(self, **plain_values: Any) -> None:
        """Refuse settings that transformers acts on and jaxmm does not, unless they have this value."""
        for name, plain in plain_values.items():
            if self._values.get(name, plain) != plain:
                raise self.error(name, "jaxmm does not implement this")
