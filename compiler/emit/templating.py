"""Renders the Jinja templates."""

import functools
from pathlib import Path
from typing import Any

import jinja2

_FOLDER = Path(__file__).parents[2] / "templates"


@functools.cache
def _environment() -> jinja2.Environment:
    return jinja2.Environment(
        loader=jinja2.FileSystemLoader(_FOLDER),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        auto_reload=False,
    )


def render(template: str, **context: Any) -> str:
    return _environment().get_template(template).render(context)


def render_macro(template: str, macro: str, *arguments: object, **context: Any) -> str:
    return str(getattr(_environment().get_template(template).make_module(context), macro)(*arguments))
