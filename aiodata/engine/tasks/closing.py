"""Closing an iterator of the user's, which may have no way to be closed."""


def close(iterator: object) -> None:
    if callable(close_it := getattr(iterator, "close", None)):
        close_it()


async def aclose(iterator: object) -> None:
    try:
        if callable(close_it := getattr(iterator, "aclose", None)):
            await close_it()
    except BaseExceptionGroup as group:  # a task group in the generator wraps the GeneratorExit
        if (others := group.split(GeneratorExit)[1]) is not None:
            raise others from None
