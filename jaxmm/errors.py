"""The errors that jaxmm raises on purpose. Each message names its cause."""


class JaxmmError(Exception):
    """Base of every error that jaxmm raises on purpose."""


class InputError(JaxmmError):
    """A request or an option is wrong. `index` is the request's place in the call, where it has one."""

    def __init__(self, message: str, *, index: int | None = None) -> None:
        super().__init__(message if index is None else f"Request {index}: {message}")
        self.index = index


class AdapterError(JaxmmError):
    """An adapter cannot be read, or would not run exactly as in PEFT."""


class CheckpointError(JaxmmError):
    """A model cannot be read, or would not run exactly as in transformers."""
