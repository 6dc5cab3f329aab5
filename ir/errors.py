"""The exception behind every refusal."""


class Error(Exception):
    """dynfuse cannot do what was asked. The message names the cause and what would work."""


def require(condition: object, problem: str) -> None:
    if not condition:
        raise Error(problem)
