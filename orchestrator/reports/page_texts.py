"""The table of texts in the page's data."""

from .formatting import printable


class Texts:
    """Texts that the page's data holds once, and refers to by number.

    Frames, reasons and the lines of records repeat so often that they would fill the page.
    """

    def __init__(self) -> None:
        self._numbers: dict[str, int] = {}

    def add(self, text: str) -> int:
        return self._numbers.setdefault(text, len(self._numbers))

    def all(self) -> list[str]:
        return [printable(text) for text in self._numbers]
