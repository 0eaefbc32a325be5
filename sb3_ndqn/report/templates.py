"""Filling in the pages' templates. Every value is escaped, so that a user's text stays text."""

from jinja2 import Environment, PackageLoader, StrictUndefined


def filled(template: str, **content: object) -> str:
    loader = PackageLoader("sb3_ndqn", "report")
    pages = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    return pages.get_template(template).render(content)
