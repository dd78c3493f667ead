"""A model as lm-evaluation-harness wants it. It reads requests as its `hf` model does."""

import difflib
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import lm_eval
import torch
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.tasks import TaskManager
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from steadygpt.data.chat_template import render
from steadygpt.errors import UserError
from steadygpt.inference.generation import Sampling, continue_tokens
from steadygpt.inference.language_model import LanguageModel
from steadygpt.inference.scoring import continuation_scores
from steadygpt.support.display import progress

Scores = dict[str, dict[str, Any]]  # by task, and then by names like "acc,none"


class HarnessModel(TemplateLM):  # type: ignore[misc]
    tokenizer_name = "steadygpt"

    def __init__(self, model: LanguageModel) -> None:
        super().__init__()
        self.model, self._ours = model, model.tokenizer
        self._ends = [*model.end_tokens] or [model.tokenizer.end_of_text]

    @property
    def eot_token_id(self) -> int:
        return self._ends[0]

    @property
    def prefix_token_id(self) -> int:
        bos = self._ours.id_of(self._ours.conventions.special_tokens.get("bos_token"))
        return self.eot_token_id if bos is None else bos

    def tok_encode(self, string: str, add_special_tokens: bool | None = None) -> list[int]:
        ids = self._ours.encode(string)
        is_bare = add_special_tokens is False or ids[:1] == [self.prefix_token_id]
        return ids if is_bare else [*self.model.opening_tokens, *ids]

    def apply_chat_template(self, chat_history: Any, add_generation_prompt: bool = True) -> str:
        text, last = render(self._ours, chat_history, add_generation_prompt), chat_history[-1]
        if add_generation_prompt:
            return text
        return "".join(text.rpartition(last["content"].strip())[:2])  # to go on with that message

    def _loglikelihood_tokens(self, requests: Any, **_: Any) -> list[tuple[float, bool]]:
        pairs = [(context or [self.prefix_token_id], rest) for _, context, rest in requests]
        return continuation_scores(self.model.network, pairs, self.model.context_length)

    def loglikelihood_rolling(self, requests: Any, disable_tqdm: bool = False) -> list[float]:
        sums = []
        for request in requests:
            ids, length = self.tok_encode(request.args[0]), self.model.context_length
            windows = get_rolling_token_windows(ids, self.prefix_token_id, length, context_len=1)
            pairs = [(None, *make_disjoint_window(window)) for window in windows]
            sums.append(sum(score for score, _ in self._loglikelihood_tokens(pairs)))
        return sums

    def generate_until(self, requests: Any, disable_tqdm: bool = False) -> list[str]:
        texts = []
        with progress("Generating", len(requests), " texts") as bar:
            for request in requests:
                texts.append(self._generate(request.args[0], normalize_gen_kwargs(request.args[1])))
                bar.update()
        return texts

    def _generate(self, prompt: str, options: dict[str, Any]) -> str:
        model, most = self.model, options["max_gen_toks"]
        settings = self._ours.conventions.generation | options
        sampling = Sampling(
            settings.get("temperature", 1.0) if settings["do_sample"] else 0,
            settings.get("top_k") or None,
            settings.get("top_p") or 1.0,
            settings.get("repetition_penalty") or 1.0,
        )
        ids = self.tok_encode(prompt) or [self.prefix_token_id]
        if most < model.context_length:  # otherwise the window slides
            ids = ids[most - model.context_length :]
        sizes = model.context_length, self._ours.vocab_size
        seed = int(torch.randint(2**62, ()))  # the harness has seeded torch
        stops, written, text = [stop for stop in options["until"] if stop], [], ""
        for (token,) in islice(continue_tokens(model.network, ids, *sizes, sampling, seed), most):
            written += [token] * (token not in self._ours.special_ids)
            text = self._ours.decode(written)
            if token in self._ends or any(stop in text for stop in stops):
                break
        return text[: min((text.index(stop) for stop in stops if stop in text), default=None)]


class Tasks:
    """Names of the harness's tasks, and YAML files of tasks. A fault in one shows at once."""

    def __init__(self, names: list[str]) -> None:
        files = [Path(name).expanduser() for name in names if name.endswith((".yaml", ".yml"))]
        if missing := [file for file in files if not file.is_file()]:
            raise UserError(f"There is no task file at {missing[0]}. Check --tasks.")
        others = [name for name in names if not name.endswith((".yaml", ".yml"))]
        logging.getLogger("lm_eval").setLevel(logging.ERROR)
        self._manager = TaskManager(include_defaults=bool(others))  # which takes seconds to list
        self._names = [str(file) for file in files]
        for name in others:
            if not (found := self._manager.match_tasks([name])):
                close = difflib.get_close_matches(name, self._manager.all_tasks, n=3)
                hint = f"Did you mean {' or '.join(close)}?" if close else "Run: lm-eval ls tasks"
                raise UserError(f"lm-evaluation-harness has no task {name}. {hint}")
            self._names += found
        for name in self._names:
            remedy = "The harness's own tasks fetch their data from the Hugging Face hub."
            with _explaining(f"The task {name} could not be loaded", remedy):
                self._manager.load(name)

    def score(self, model: LanguageModel, **options: Any) -> Scores:
        options |= {"tasks": self._names, "task_manager": self._manager, "log_samples": False}
        with _explaining("lm-evaluation-harness failed", "It may not suit this model."):
            return dict(lm_eval.simple_evaluate(HarnessModel(model), **options)["results"])


@contextmanager
def _explaining(what: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # a task's own code and its data can raise anything
        cause = " ".join(f"{type(error).__name__}: {error}".split())[:300]
        raise UserError(f"{what} ({cause}). Check the task and its data. {remedy}") from None
