"""One module per command, named after it with `_` for `-`.

The first line of its docstring is the summary and the rest the description. It has `EXAMPLES`, a string,
`configure(parser)` and `main(args)`, which returns the exit code. It may have `EXIT_CODES`, a string too.
The manual pages and the completion are made from these, so importing the module must need no other package.
"""

OK, FAILED, BAD_INPUT = 0, 1, 2


class Refusal(Exception):
    """The command cannot go on. The message says why, and what to do."""

    def __init__(self, message: str, code: int = FAILED) -> None:
        super().__init__(message)
        self.code = code
