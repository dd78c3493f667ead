"""Any of our models as lm-eval's own `HFLM`, with the token ids of its `tokenizer.json`.

HFLM takes only a model of transformers. A stock network, which the user has not changed, has one.
Any other network is wrapped to look like one. A request is one question of a task to the model.
"""

import json
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers
from lm_eval.models.huggingface import HFLM
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.utils import simple_parse_args_string
from torch import Tensor
from transformers.modeling_outputs import CausalLMOutput

from steadygpt.addons.pretrained import in_transformers
from steadygpt.addons.pretrained.hf_config import to_config
from steadygpt.addons.pretrained.hf_conventions import generation_config, tokenizer_files
from steadygpt.addons.pretrained.hf_format import to_transformers
from steadygpt.addons.pretrained.hf_network import TransformersNetwork
from steadygpt.errors import UserError
from steadygpt.inference.continuations import continuation_scores
from steadygpt.inference.language_model import LanguageModel
from steadygpt.inference.scoring import TOKENS_PER_BATCH
from steadygpt.model.gpt import GPT
from steadygpt.model.probe import Probe, forward_of
from steadygpt.model.protocol import is_stock

# The options of HFLM that act on a model that is loaded already. It would ignore its others.
_MODEL_OPTIONS = (
    *("batch_size", "max_batch_size", "logits_cache", "truncation", "softmax_dtype"),
    *("mixed_precision_dtype", "add_bos_token", "prefix_token_id", "think_end_token"),
    *("enable_thinking", "chat_template_args"),
)
_NO_LIMIT = 2**31  # on the tokens of a prompt and its answer


def model_options(model_args: str) -> dict[str, Any]:
    """Parse `--model_args` as lm-eval does, and refuse an option that would have no effect."""
    options = dict(simple_parse_args_string(model_args))
    for name in options:
        if name not in _MODEL_OPTIONS:
            raise UserError(
                f"--model_args has {name}, and takes only {', '.join(_MODEL_OPTIONS)}. "
                "evaluate loads the model itself, by --device and --context_length."
            )
    return options


class HarnessModel(HFLM):  # type: ignore[misc]
    """lm-eval's `hf` model, which also takes an answer that is longer than the model's context.

    HFLM refuses those, and a small model meets them in most tasks.
    """

    def __init__(self, model: LanguageModel, **options: Any) -> None:
        """Hand the model and its tokenizer to HFLM. `options` are those of `--model_args`."""
        self._language_model = model
        self._options = options
        # HFLM loads the tokenizer from a folder. The folder gets no config.json, since with one
        # transformers might replace tokenizer.json's rules by those of the model's family.
        files = tokenizer_files(model.tokenizer, model.context_length, reads_as_we_do=True)
        with TemporaryDirectory() as folder:
            for name, content in files.items():
                Path(folder, name).write_text(json.dumps(content))
            super().__init__(
                _transformers_form(model),
                tokenizer=folder,
                max_length=model.context_length,
                **options,
            )

    def _loglikelihood_tokens(self, requests: Any, **options: Any) -> list[tuple[float, bool]]:
        """Score each request, which is (its texts, the context's ids, the continuation's ids).

        lm-eval's HFLM rejects a continuation that is empty or over `max_length`, so we score those.
        Each score is (the continuation's log-probability, whether greedy decoding would give it).
        """
        fits = [0 < len(continuation) <= self.max_length for _, _, continuation in requests]
        fitting, others = _split(requests, fits)
        fitting_scores = []
        if fitting:
            self._choose_batch_size(fitting)
            fitting_scores = super()._loglikelihood_tokens(fitting, **options)
        pairs = [(context, continuation) for _, context, continuation in others]
        other_scores = continuation_scores(self._language_model.network, pairs, self.max_length)
        return _interleave(fitting_scores, other_scores, fits)

    def _choose_batch_size(self, requests: Any) -> None:
        """Set HFLM's batch size so that a padded batch has about `TOKENS_PER_BATCH` tokens.

        HFLM's own default is one request at a time. A `batch_size` in `--model_args` is left as it
        is.
        """
        if "batch_size" not in self._options:
            lengths = [len(context) + len(continuation) for _, context, continuation in requests]
            requests_per_batch = TOKENS_PER_BATCH // max(lengths)
            self.batch_size_per_gpu = max(1, requests_per_batch)

    def generate_until(self, requests: Any, disable_tqdm: bool = False) -> list[str]:
        """Generate an answer to each request.

        HFLM, lm-eval's base class, refuses a request whose answer may fill the whole context. Such
        requests go to a second HFLM, which drops the oldest tokens as the text grows.
        """
        if "batch_size" not in self._options:
            # In a batch, a prompt's padding would use up some of the task's length limit.
            self.batch_size_per_gpu = 1
        fits = [self._longest_answer(request) < self.max_length for request in requests]
        fitting, others = _split(requests, fits)
        fitting_answers = super().generate_until(fitting, disable_tqdm) if fitting else []
        other_answers = self._sliding_hflm().generate_until(others, disable_tqdm) if others else []
        return _interleave(fitting_answers, other_answers, fits)

    def _longest_answer(self, request: Any) -> int:
        """Return the most tokens that the task allows the answer to this request."""
        _prompt, generation_kwargs = request.args
        return normalize_gen_kwargs(generation_kwargs, self.max_gen_toks)["max_gen_toks"]

    def _sliding_hflm(self) -> Any:
        """Return a second HFLM for answers that outgrow the context.

        It is told of no limit, and its network reads only the last tokens of the text so far.
        """
        model = self._language_model
        return HFLM(
            _AnyNetwork(model), tokenizer=self.tokenizer, max_length=_NO_LIMIT, **self._options
        )


def _split(requests: list[Any], fits: list[bool]) -> tuple[list[Any], list[Any]]:
    """Return the requests that HFLM can take, for which `fits` is true, and then the others."""
    fitting = [request for request, fit in zip(requests, fits, strict=True) if fit]
    others = [request for request, fit in zip(requests, fits, strict=True) if not fit]
    return fitting, others


def _interleave(of_fitting: list[Any], of_others: list[Any], fits: list[bool]) -> list[Any]:
    """Put the results of the two lists of `_split` back into the order of the requests."""
    fitting = iter(of_fitting)
    others = iter(of_others)
    return [next(fitting if fit else others) for fit in fits]


def _transformers_form(model: LanguageModel) -> Any:
    """Return the network as a model of transformers, for HFLM to run.

    transformers' own class is preferred, since it generates with a cache. A network that has no
    such class, or does not give its logits there, is wrapped in `_AnyNetwork`.
    """
    network = model.network
    if not is_stock(network):  # the user has changed it, or written it
        return _AnyNetwork(model)
    hf_model = network.model if isinstance(network, TransformersNetwork) else _gpt_converted(model)
    if hf_model is None:  # the converted GPT did not reproduce our logits
        return _AnyNetwork(model)
    hf_model.generation_config = _generation_config(model)
    return hf_model


def _gpt_converted(model: LanguageModel) -> Any | None:
    """Return transformers' own model with this GPT's weights.

    Return None if that model gives other logits, as when the source of our GPT has been edited.
    """
    network = model.network
    assert isinstance(network, GPT)
    shape = network.shape
    weights = to_transformers(network.state_dict(), shape)
    try:
        hf_model = in_transformers.build(to_config(shape), weights)
    except UserError:  # the weights' names or shapes do not fit transformers' class
        return None
    hf_model.to(next(network.parameters()).device)
    end_of_text = model.tokenizer.end_of_text
    # A probe is a sample of the network's logits for fixed tokens.
    probe = Probe.take(
        forward_of(network), shape.vocab_size, model.context_length, end_of_text=end_of_text
    )
    return hf_model if probe.accepts(in_transformers.forward_of_model(hf_model)) else None


def _generation_config(model: LanguageModel) -> Any:
    """Return the sampling settings and the special tokens that an export of the model has."""
    stated = generation_config(model, _count_logits(model), model.context_length)
    return transformers.GenerationConfig(**stated)


@torch.no_grad()
def _count_logits(model: LanguageModel) -> int:
    """Run the network on one token, to see how many logits it gives.

    That is the `vocab_size` for transformers, which a user's network need not state anywhere.
    """
    return forward_of(model.network)(torch.zeros(1, 1, dtype=torch.long)).size(-1)


class _AnyNetwork(transformers.PreTrainedModel, transformers.GenerationMixin):
    """A network from tokens to logits, as a model that HFLM can call and generate with.

    It keeps no cache, and so reads its whole window again for each new token.
    """

    def __init__(self, model: LanguageModel) -> None:
        super().__init__(transformers.PreTrainedConfig())
        self.network = model.network
        self.context_length = model.context_length
        self.generation_config = _generation_config(model)
        self.config.vocab_size = _count_logits(model)  # for beam search

    def tie_weights(self, *args: Any, **kwargs: Any) -> None:
        """Do nothing. HFLM calls this on any model, but the network has tied its own weights."""

    def generate(self, *args: Any, **options: Any) -> Any:
        """Generate without a cache, although HFLM asks for one."""
        return super().generate(*args, **options | {"use_cache": False})

    def prepare_inputs_for_generation(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, **_: Any
    ) -> dict[str, Any]:
        """Return the arguments of `forward` for the next token: the whole text so far, and a mask.

        There is always a mask, since that is how `forward` tells generating from scoring.
        """
        if attention_mask is None:
            attention_mask = torch.ones_like(input_ids)
        return {"input_ids": input_ids, "attention_mask": attention_mask}

    def forward(self, input_ids: Tensor, attention_mask: Tensor | None = None, **_: Any) -> Any:
        """Return the logits of every position, or when generating those of the last alone."""
        if attention_mask is None:  # HFLM scores without a mask, and generating always has one
            return CausalLMOutput(logits=self.network(input_ids))
        # The network takes no mask, so each text is read by itself, without its padding.
        last_logits = []
        for tokens, is_text in zip(input_ids, attention_mask.bool(), strict=True):
            window = tokens[is_text][-self.context_length :]
            last_logits.append(self.network(window[None])[:, -1:])  # (1, 1, vocabulary)
        return CausalLMOutput(logits=torch.cat(last_logits))
