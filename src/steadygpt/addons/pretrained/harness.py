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
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.tasks import TaskManager
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from steadygpt.errors import UserError
from steadygpt.inference.continuations import continuation_scores
from steadygpt.inference.generation import Sampling, continue_tokens
from steadygpt.inference.language_model import LanguageModel
from steadygpt.inference.prompts import end_tokens
from steadygpt.support.display import progress

Scores = dict[str, dict[str, Any]]  # by task, and then by names like "acc,none"

_SUPPORTED = (
    *("until", "max_gen_toks", "max_new_tokens", "max_length", "do_sample", "temperature"),
    *("top_k", "top_p", "repetition_penalty"),
)
# They are for speed, padding or beams, or the harness sets them itself.
_CANNOT_MATTER = (
    *("use_cache", "cache_implementation", "pad_token_id", "early_stopping", "length_penalty"),
    *("output_attentions", "output_hidden_states", "output_scores"),
)
_FOR_SAMPLING = ("min_p", "top_h", "typical_p", "epsilon_cutoff", "eta_cutoff")
# The value at which an option does nothing, if that is not 0, false or empty.
_IDLE_AT_ONE = (
    *("num_beams", "num_beam_groups", "num_return_sequences", "typical_p"),
    *("encoder_repetition_penalty", "guidance_scale"),
)
_DEFAULT_TOP_K = 50  # of transformers
_PREFIX_END = "END_OF_THE_PREFIX"


class HarnessModel(TemplateLM):  # type: ignore[misc]
    tokenizer_name = "steadygpt"

    def __init__(self, model: LanguageModel) -> None:
        super().__init__()
        self.model, self._ours = model, model.tokenizer
        self._ends = end_tokens(model.tokenizer)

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
        return ids if is_bare else [*self._ours.opening, *ids]

    def apply_chat_template(self, chat_history: Any, add_generation_prompt: bool = True) -> str:
        from steadygpt.addons.chat.chat_template import render  # `check_for_tasks` has required it

        if add_generation_prompt:
            return render(self._ours, chat_history)
        # The text stops inside the last message. The space shows whether the template trims it.
        *earlier, last = chat_history
        marked = last | {"content": f"{last['content']}{_PREFIX_END} "}
        text, found, rest = render(self._ours, [*earlier, marked], False).rpartition(_PREFIX_END)
        if not found:
            raise UserError(
                "The model's chat template leaves out the task's gen_prefix. Take that out of the "
                "task, or leave out --apply_chat_template."
            )
        return text if rest.startswith(" ") else text.rstrip()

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
        texts, options = [], [self._options(request.args[1]) for request in requests]
        with progress("Generating", len(requests), " texts") as bar:
            for request, each in zip(requests, options, strict=True):
                texts.append(self._generate(request.args[0], each))
                bar.update()
        return texts

    def _options(self, of_task: dict[str, Any]) -> dict[str, Any]:
        """The task's, on top of the model's own. One that we would not honour is refused."""
        own = {k: v for k, v in self._ours.conventions.generation.items() if v is not None}
        own.pop("max_length", None)  # the harness always sets one
        own["suppress_tokens"] = [  # padding is never chosen
            token for token in own.get("suppress_tokens", ()) if token < self._ours.vocab_size
        ]
        asked = {"temperature": 0.0, **normalize_gen_kwargs(of_task)}
        options = {"top_k": _DEFAULT_TOP_K} | own | asked
        for name, value in options.items():
            is_idle = value in (None, 1) if name in _IDLE_AT_ONE else value in (None, 0, [])
            if name in _FOR_SAMPLING and not options["do_sample"]:
                continue
            if not (is_idle or name in _SUPPORTED or name in _CANNOT_MATTER):
                place = "the task's generation_kwargs"
                if name not in asked:
                    place = "the model's generation_config.json"
                raise UserError(
                    f"{name} is {value} in {place}, and evaluate does not generate that way. "
                    "Take it out, or export the model and run lm-eval --model hf on that."
                )
        if options["do_sample"] and not options["temperature"]:
            raise UserError(
                "The task has do_sample and no temperature above 0. Add one to its "
                "generation_kwargs."
            )
        return options

    def _generate(self, prompt: str, options: dict[str, Any]) -> str:
        model, ours, most = self.model, self._ours, options["max_gen_toks"]
        sampling = Sampling(
            options["temperature"],
            options["top_k"] or None,
            options.get("top_p") or 1.0,
            options.get("repetition_penalty") or 1.0,
        )
        ids = self.tok_encode(prompt) or [self.prefix_token_id]
        if most < model.context_length:  # otherwise the window slides
            ids = ids[most - model.context_length :]
        if length := options.get("max_length"):
            most = length - len(ids)
        # In transformers, the model's own limit wins over the one that the harness passes.
        if (most := options.get("max_new_tokens") or most) < 1:
            raise UserError(
                f"The task leaves no room for an answer after a prompt of {len(ids)} tokens. "
                "Raise its max_length or max_gen_toks."
            )
        sizes = model.context_length, ours.vocab_size
        seed = int(torch.randint(2**62, ()))  # the harness has seeded torch
        stops = [stop for stop in (*options["until"], ours.decode([self.eot_token_id])) if stop]
        written = []
        for (token,) in islice(continue_tokens(model.network, ids, *sizes, sampling, seed), most):
            written.append(token)
            text = ours.decode(written)  # a stop may be a special token
            if token in self._ends or any(stop in text for stop in stops):
                break
        text = ours.decode(token for token in written if token not in ours.special_ids)
        return postprocess_generated_text(text, stops, None)


class Tasks:
    """Names of the harness's tasks, and YAML files of tasks. A fault in one shows at once."""

    def __init__(self, names: list[str]) -> None:
        files = [name for name in names if name.endswith((".yaml", ".yml"))]
        others = [name for name in names if name not in files]
        for name in files:
            if not Path(name).expanduser().is_file():
                raise UserError(f"There is no task file at {name}. Check --tasks.")
        logging.getLogger("lm_eval").setLevel(logging.ERROR)
        self._manager = TaskManager(include_defaults=bool(others))  # which takes seconds to list
        self._names = [str(Path(name).expanduser()) for name in files]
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
