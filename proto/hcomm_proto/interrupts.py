"""What the other ranks are told when an exception, such as Ctrl-C, stops a rank's call half way."""


def interruption_reason(error: BaseException, during: str = "") -> str:
    """The reason for the abort that follows. `during` says what was interrupted, such as "while leaving"."""
    return f"it was interrupted {during + ' ' if during else ''}by {error!r}"
