"""Finding the stored models that `model.init_from` and `data.tokenizer` name."""

from steadygpt.cli.parser import STOCK
from steadygpt.cli.request import Request, stated_models
from steadygpt.errors import UserError
from steadygpt.runs.names import OF_THE_NEWEST, model_path, require_model
from steadygpt.runs.settings import flatten
from steadygpt.support import display

_TOKENIZER_HINT = (
    "data.tokenizer takes bytes, char, bpe, a tokenizer.json, a run, a model's folder, "
    "or a model of the hub as OWNER/NAME."
)


def expand_model_names(request: Request) -> None:
    """Replace a model's name in the config by its path: a run's name, `last` or `best`.

    The run stores these settings, and by the time it is resumed the name may mean another run.
    """
    saved = flatten(request.saved_settings)
    for key, name in stated_models(request).items():
        # A resumed run keeps what it has stored, even if a newer run has taken that name.
        if name == saved.get(key):
            continue
        path = model_path(name, request.root)
        request.config[key] = path
        means_newest_run = name in OF_THE_NEWEST and path != name  # `last` or `best`
        if means_newest_run and request.config.auto_resume:
            raise UserError(
                f"{key} is {name}, which will mean this run itself when --auto_resume repeats the "
                f"command. Set it to {display.quoted(path)}."
            )


def require_models(request: Request) -> None:
    """Refuse a named model that does not exist, before any text is read."""
    # A checkpoint has its own weights and tokenizer, and a user's class may accept other names.
    if request.checkpoint or request.classes != STOCK:
        return
    for key, name in stated_models(request).items():
        require_model(name, request.root, _TOKENIZER_HINT if key == "data.tokenizer" else "")
