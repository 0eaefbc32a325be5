"""What MkDocs does to a page before it renders it."""

import re

_LINK_OUT_OF_DOCS = re.compile(r"\[([^\]]+)\]\(\.\./[^)]+\)")


def on_page_markdown(markdown: str, **_: object) -> str:
    """The site holds only docs/, so a link to another file of the repository becomes plain text."""
    return _LINK_OUT_OF_DOCS.sub(r"\1", markdown)
