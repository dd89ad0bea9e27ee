"""The one error that users are meant to see."""


class UnstallError(Exception):
    """Bad input or an unusable environment. The message names the cause and what to do."""
