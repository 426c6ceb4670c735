"""Notes on a user's exception."""


def add_note(error: BaseException, text: str) -> None:
    """Unlike the method, this works on a frozen exception, and adds the same note only once."""
    note, notes = f"aiodata: {text}", getattr(error, "__notes__", [])
    if note not in notes:
        error.__dict__["__notes__"] = [*notes, note]
