"""Filling in an HTML page's template, and writing the page and its pictures.

An earlier report is replaced, but never a file that steadygpt did not write.
"""

import base64
from pathlib import Path
from typing import Any

import jinja2

from steadygpt.addons.reports.pictures import SOFTWARE
from steadygpt.errors import UserError
from steadygpt.support import display
from steadygpt.support.files import atomic_write, write_text

_OUR_TITLES = (b"<title>steadygpt report</title>", b"<title>steadygpt sweep</title>")
_OUR_PNG_METADATA = f"Software\0{SOFTWARE}".encode()


def render(template: Path, pictures: dict[str, bytes], **values: Any) -> str:
    """Fill in a Jinja template, which can import the macros of `page.html`. Text is escaped."""
    loader = jinja2.FileSystemLoader([template.parent, Path(__file__).parent])
    environment = jinja2.Environment(loader=loader, autoescape=True)
    base64_pictures = {name: base64.b64encode(png).decode() for name, png in pictures.items()}
    return environment.get_template(template.name).render(pictures=base64_pictures, **values) + "\n"


def write_page(folder: Path, html: str, pictures: dict[str, bytes]) -> Path:
    """Write `report.html` and a PNG file for each picture, and return the page's path."""
    page = folder / "report.html"
    png_by_file = {folder / f"{name}.png": png for name, png in pictures.items()}
    foreign_file = _first_foreign_file(page, list(png_by_file))
    if foreign_file:
        raise UserError(
            f"{display.short(foreign_file)} is in the way, and steadygpt did not write it. "
            "Move it, or give report another folder with --output."
        )

    folder.mkdir(parents=True, exist_ok=True)
    for file, png in png_by_file.items():
        with atomic_write(file) as output:
            output.write(png)
    write_text(page, html)
    return page


def _first_foreign_file(page: Path, picture_files: list[Path]) -> Path | None:
    """Find a file that writing the report would overwrite, and that steadygpt did not write.

    Our page is known by its title, and our pictures by their metadata. None means all is safe.
    """
    earlier_html = b""
    if page.exists():
        earlier_html = page.read_bytes()
        if not any(title in earlier_html for title in _OUR_TITLES):
            return page

    for file in picture_files:
        if not file.exists():
            continue
        png = file.read_bytes()
        # An older release wrote pictures without our metadata, but embedded them in its page.
        is_in_earlier_page = earlier_html and base64.b64encode(png) in earlier_html
        if not (_OUR_PNG_METADATA in png or is_in_earlier_page):
            return file
    return None
