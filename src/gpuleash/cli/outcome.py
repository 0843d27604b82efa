"""How a command ends."""

OK, FAILED, BAD_INPUT = 0, 1, 2


class Refusal(Exception):
    """The command cannot go on. The message says why, and what to do."""

    def __init__(self, message: str, code: int = FAILED) -> None:
        super().__init__(message)
        self.code = code
