"""The errors that a user can meet. Each names its cause and, where there is one, the next step."""


class Error(Exception):
    def __init__(self, cause: str, next_step: str = "") -> None:
        super().__init__(f"{cause}\n{next_step}".strip())
        self.cause = cause
        self.next_step = next_step


class InputError(Error):
    """The command, or a file or model that it names, is at fault."""


class ConversionError(Error):
    """The input is sound, and could not be converted or run."""
