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
    """Return a model's text conventions (special tokens and so on) with another chat template.

    `name` is the path or URL of a Jinja file, or "plain" for our built-in ChatML template.
    """
    if name == "plain":  # the built-in template is used wherever the template is None
        return replace(conventions, chat_template=None)
    file = fetched(name, checkpoints="none")  # downloads a URL. Only runs have checkpoints
    if not file.is_file():
        raise UserError(f"data.chat_template is {Place(name)}. Name a Jinja file, or plain.")
    template = read_text(file, str(Place(name)), log.warning, MOST_TEMPLATE_CHARS)
    return replace(conventions, chat_template=template)
