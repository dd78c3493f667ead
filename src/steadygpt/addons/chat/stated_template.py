"""`data.chat_template`: a template in place of the model's own."""

import logging
from dataclasses import replace

from steadygpt.data.reading.decoding import read_text
from steadygpt.data.tokens.tokenizer import Conventions
from steadygpt.errors import UserError
from steadygpt.runs.locating import fetched
from steadygpt.support.places import Place

MOST_TEMPLATE_CHARS = 1 << 20

log = logging.getLogger(__name__)


def with_template(conventions: Conventions, name: str) -> Conventions:
    """Return the conventions with the template in the file `name`, or with the `plain` one."""
    if name == "plain":  # None leads to the plain template, as for a model that has no template
        return replace(conventions, chat_template=None)
    file = fetched(name, checkpoints="none")  # a URL is downloaded first
    if not file.is_file():
        raise UserError(f"data.chat_template is {Place(name)}. Name a Jinja file, or plain.")
    template = read_text(file, str(Place(name)), log.warning, MOST_TEMPLATE_CHARS)
    return replace(conventions, chat_template=template)
