"""Running the tasks of lm-evaluation-harness on our models."""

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

# The options of generating, by transformers' names, that we honour.
_SUPPORTED = (
    *("until", "max_gen_toks", "max_new_tokens", "max_length", "do_sample", "temperature"),
    *("top_k", "top_p", "repetition_penalty"),
)
# These are for speed, padding or beams, or the harness sets them itself.
_CANNOT_MATTER = (
    *("use_cache", "cache_implementation", "pad_token_id", "early_stopping", "length_penalty"),
    *("output_attentions", "output_hidden_states", "output_scores"),
)
# These matter only with `do_sample`.
_FOR_SAMPLING = ("min_p", "top_h", "typical_p", "epsilon_cutoff", "eta_cutoff")
# These do nothing at 1. Any other option does nothing at 0, false or empty.
_IDLE_AT_ONE = (
    *("num_beams", "num_beam_groups", "num_return_sequences", "typical_p"),
    *("encoder_repetition_penalty", "guidance_scale"),
)
_DEFAULT_TOP_K = 50  # of transformers
_PREFIX_END = "END_OF_THE_PREFIX"
_MOST_CAUSE_CHARS = 300


class HarnessModel(TemplateLM):  # type: ignore[misc]
    """Our model as the harness wants one. It reads requests as the harness's `hf` model does."""

    tokenizer_name = "steadygpt"

    def __init__(self, model: LanguageModel) -> None:
        super().__init__()
        self.model = model
        self._tokenizer = model.tokenizer
        self._end_tokens = end_tokens(model.tokenizer)

    @property
    def eot_token_id(self) -> int:
        return self._end_tokens[0]

    @property
    def prefix_token_id(self) -> int:
        """The token that stands for an empty context: the BOS, or else end-of-text."""
        bos = self._tokenizer.id_of(self._tokenizer.conventions.special_tokens.get("bos_token"))
        return self.eot_token_id if bos is None else bos

    def tok_encode(self, string: str, add_special_tokens: bool | None = None) -> list[int]:
        """Encode a text behind the model's opening tokens, unless it has them or wants none."""
        ids = self._tokenizer.encode(string)
        if add_special_tokens is False or ids[:1] == [self.prefix_token_id]:
            return ids
        return [*self._tokenizer.opening, *ids]

    def apply_chat_template(self, chat_history: Any, add_generation_prompt: bool = True) -> str:
        """Render a chat for the model to answer, or else to go on with its last message."""
        from steadygpt.addons.chat.chat_template import render  # `check_for_tasks` has required it

        if add_generation_prompt:
            return render(self._tokenizer, chat_history)
        # The text must stop inside the last message, so a mark goes there, and we cut at the mark.
        # The space after it shows whether the template trims a message.
        *earlier, last = chat_history
        marked = last | {"content": f"{last['content']}{_PREFIX_END} "}
        rendered = render(self._tokenizer, [*earlier, marked], False)
        text, mark, after_mark = rendered.rpartition(_PREFIX_END)
        if not mark:
            raise UserError(
                "The model's chat template leaves out the task's gen_prefix. Take that out of the "
                "task, or leave out --apply_chat_template."
            )
        return text if after_mark.startswith(" ") else text.rstrip()

    def _loglikelihood_tokens(self, requests: Any, **_: Any) -> list[tuple[float, bool]]:
        """Score each request, which is (its texts, the context's ids, the continuation's ids)."""
        pairs = [
            (context or [self.prefix_token_id], continuation)
            for _texts, context, continuation in requests
        ]
        return continuation_scores(self.model.network, pairs, self.model.context_length)

    def loglikelihood_rolling(self, requests: Any, disable_tqdm: bool = False) -> list[float]:
        """Return the log-probability of each whole text, in the harness's own windows."""
        totals = []
        for request in requests:
            ids = self.tok_encode(request.args[0])
            windows = get_rolling_token_windows(
                ids, self.prefix_token_id, self.model.context_length, context_len=1
            )
            window_requests = [(None, *make_disjoint_window(window)) for window in windows]
            totals.append(sum(score for score, _ in self._loglikelihood_tokens(window_requests)))
        return totals

    def generate_until(self, requests: Any, disable_tqdm: bool = False) -> list[str]:
        """Answer each request, which is a prompt and its options. All options are checked first."""
        all_options = [self._options(request.args[1]) for request in requests]
        answers = []
        with progress("Generating", len(requests), " texts") as bar:
            for request, options in zip(requests, all_options, strict=True):
                answers.append(self._generate(request.args[0], options))
                bar.update()
        return answers

    def _options(self, generation_kwargs: dict[str, Any]) -> dict[str, Any]:
        """Lay a task's options over the model's own, and refuse one that we would not honour."""
        task_options = {"temperature": 0.0, **normalize_gen_kwargs(generation_kwargs)}
        options = {"top_k": _DEFAULT_TOP_K} | self._model_options() | task_options
        for name, value in options.items():
            if name in _SUPPORTED or not _has_effect(name, options):
                continue
            if name in task_options:
                place = "the task's generation_kwargs"
            else:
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

    def _model_options(self) -> dict[str, Any]:
        """Return the options of the model's `generation_config.json` that apply to a task."""
        stated = self._tokenizer.conventions.generation
        options = {name: value for name, value in stated.items() if value is not None}
        options.pop("max_length", None)  # the harness always sets one
        # An id beyond the tokenizer's is padding, which is never chosen anyway.
        suppressed = options.get("suppress_tokens", ())
        options["suppress_tokens"] = [i for i in suppressed if i < self._tokenizer.vocab_size]
        return options

    def _generate(self, prompt: str, options: dict[str, Any]) -> str:
        """Continue a prompt up to an end token, a stop string or the options' limit."""
        tokenizer = self._tokenizer
        sampling = Sampling(
            options["temperature"],
            options["top_k"] or None,
            options.get("top_p") or 1.0,
            options.get("repetition_penalty") or 1.0,
        )
        ids, max_new_tokens = self._prompt_and_limit(prompt, options)
        seed = int(torch.randint(2**62, ()))  # the harness has seeded torch
        end_of_text = tokenizer.decode([self.eot_token_id])
        stops = [stop for stop in (*options["until"], end_of_text) if stop]

        steps = continue_tokens(
            self.model.network, ids, self.model.context_length, tokenizer.vocab_size, sampling, seed
        )
        answer = []
        for (token,) in islice(steps, max_new_tokens):
            answer.append(token)
            text = tokenizer.decode(answer)  # with the special tokens, since a stop may be one
            if token in self._end_tokens or any(stop in text for stop in stops):
                break
        text = tokenizer.decode(token for token in answer if token not in tokenizer.special_ids)
        return postprocess_generated_text(text, stops, None)

    def _prompt_and_limit(self, prompt: str, options: dict[str, Any]) -> tuple[list[int], int]:
        """Return the prompt's ids, cut to leave room for the answer, and the answer's limit."""
        ids = self.tok_encode(prompt) or [self.prefix_token_id]
        max_new_tokens = options["max_gen_toks"]
        room_for_prompt = self.model.context_length - max_new_tokens
        if room_for_prompt > 0:  # otherwise the window slides
            ids = ids[-room_for_prompt:]
        if options.get("max_length"):  # which counts the prompt too
            max_new_tokens = options["max_length"] - len(ids)
        # In transformers, the model's own limit wins over the one that the harness passes.
        max_new_tokens = options.get("max_new_tokens") or max_new_tokens
        if max_new_tokens < 1:
            raise UserError(
                f"The task leaves no room for an answer after a prompt of {len(ids)} tokens. "
                "Raise its max_length or max_gen_toks."
            )
        return ids, max_new_tokens


def _has_effect(name: str, options: dict[str, Any]) -> bool:
    """Tell whether this one of the options would change the text that transformers generates."""
    if name in _CANNOT_MATTER or (name in _FOR_SAMPLING and not options["do_sample"]):
        return False
    idle_values: tuple[Any, ...] = (None, 1) if name in _IDLE_AT_ONE else (None, 0, [])
    return options[name] not in idle_values


class Tasks:
    """The harness's own tasks by name, and YAML files of tasks.

    Each is loaded at once, so that a fault in one shows before any model is scored.
    """

    def __init__(self, names: list[str]) -> None:
        files = [name for name in names if name.endswith((".yaml", ".yml"))]
        built_in = [name for name in names if name not in files]
        for name in files:
            if not Path(name).expanduser().is_file():
                raise UserError(f"There is no task file at {name}. Check --tasks.")
        logging.getLogger("lm_eval").setLevel(logging.ERROR)
        self._manager = TaskManager(include_defaults=bool(built_in))  # which takes seconds to list
        self._names = [str(Path(name).expanduser()) for name in files]
        for name in built_in:
            self._names += self._matching(name)
        for name in self._names:
            remedy = "The harness's own tasks fetch their data from the Hugging Face hub."
            with _explaining(f"The task {name} could not be loaded", remedy):
                self._manager.load(name)

    def _matching(self, pattern: str) -> list[str]:
        """List the harness's tasks that a name or a pattern matches, or refuse it with a hint."""
        matches = self._manager.match_tasks([pattern])
        if matches:
            return list(matches)
        similar = difflib.get_close_matches(pattern, self._manager.all_tasks, n=3)
        hint = f"Did you mean {' or '.join(similar)}?" if similar else "Run: lm-eval ls tasks"
        raise UserError(f"lm-evaluation-harness has no task {pattern}. {hint}")

    def score(self, model: LanguageModel, **options: Any) -> Scores:
        """Run all the tasks on a model. The options, like `limit`, are the harness's."""
        options |= {"tasks": self._names, "task_manager": self._manager, "log_samples": False}
        with _explaining("lm-evaluation-harness failed", "It may not suit this model."):
            return dict(lm_eval.simple_evaluate(HarnessModel(model), **options)["results"])


@contextmanager
def _explaining(what: str, remedy: str) -> Iterator[None]:
    """Turn any failure inside into a short message that begins with `what`, without a traceback."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # a task's own code and its data can raise anything
        cause = " ".join(f"{type(error).__name__}: {error}".split())[:_MOST_CAUSE_CHARS]
        raise UserError(f"{what} ({cause}). Check the task and its data. {remedy}") from None
