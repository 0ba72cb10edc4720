"""A LanguageModel for lm-evaluation-harness. It frames requests as the harness's `hf` model does, so scores compare."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from bitnet_jax.data.plan import TEMPLATE_DATE
from bitnet_jax.data.rendering.messages import read_conversation
from bitnet_jax.data.rendering.pieces import shared_length
from bitnet_jax.data.rendering.probing import NONCE
from bitnet_jax.data.storage import key_of
from bitnet_jax.errors import InputError, import_extra
from bitnet_jax.inference.language_model import LanguageModel
from bitnet_jax.inference.likelihoods import Likelihood
from bitnet_jax.inference.sampling import Sampler

if not TYPE_CHECKING:
    import_extra("lm_eval", "eval", "Scoring tasks")

from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

PAIRS_BETWEEN_REPORTS, TEXTS_BETWEEN_SAVES = 512, 32
_WITHOUT_EFFECT = (("num_beams", 1), ("top_k", 0), ("top_k", -1))


class HarnessModel(TemplateLM):
    """Pass it as `model` to `lm_eval.simple_evaluate`. `report` is told how many requests are done, and of how many."""

    def __init__(self, model: LanguageModel, report: Callable[[int, int], object] = lambda *_: None) -> None:
        super().__init__()
        self.model, self._report, self._seed = model.without_sampling_defaults(), report, 0
        self._renderer = dataclasses.replace(model.renderer, today=TEMPLATE_DATE)
        self._in_chat = False

    @property
    def eot_token_id(self) -> int:
        return self.model.tokenizer.eos_id

    @property
    def prefix_token_id(self) -> int:
        """What an empty context becomes."""
        conventions = self.model.conventions
        named = conventions.special_tokens.get(conventions.template_variables.get("bos_token", ""), self.eot_token_id)
        return named if conventions.bos_id is None else conventions.bos_id

    @property
    def tokenizer_name(self) -> str:
        """The harness keys its cache of requests on it."""
        return key_of(self.model.tokenizer.fingerprint, self.model.conventions.chat_template)

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        """The harness passes a conversation on as one string, so here a special token's spelling is that token."""
        renderer = self.model.renderer
        ids = renderer.render(string, as_tokens=renderer.special_tokens).ids
        return ids[1:] if add_special_tokens is False and self.model.conventions.bos_id is not None else ids

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        if self.model.conventions.chat_template is None:
            raise InputError("This model has no chat template. Score it without one.")
        self._in_chat = True

        def text(messages: list[dict[str, str]]) -> str:
            conversation = read_conversation(messages)._replace(scored=[])
            return self._renderer.render(conversation, add_generation_prompt=add_generation_prompt).text

        if add_generation_prompt:
            return text(chat_history)
        *earlier, begun = chat_history  # The model continues this message.
        cut, found, _ = text([*earlier, begun | {"content": begun["content"] + NONCE}]).rpartition(NONCE)
        if not found:
            raise InputError("The chat template leaves out the task's gen_prefix. Score it without the template.")
        return cut if text(chat_history).startswith(cut) else cut.rstrip()

    def _encode_pair(self, context: str, continuation: str) -> tuple[list[int], list[int]]:
        """A token that spans the join belongs to the continuation. The harness's own split would leave it unscored."""
        whole = self.tok_encode(context + continuation)
        join = shared_length(self.tok_encode(context.rstrip()), whole)
        return whole[:join] or [self.prefix_token_id], whole[join:]

    def loglikelihood(self, requests: Any, disable_tqdm: bool = True) -> Any:
        """Without the harness's bar, which would show only the tokenizing."""
        return super().loglikelihood(requests, disable_tqdm)

    def _loglikelihood_tokens(self, requests: Sequence[Any], **_: Any) -> list[Likelihood]:
        pairs = [(context, continuation) for _, context, continuation in requests]
        # Sorted, so that the pairs of one context stay together.
        order, found = sorted(range(len(pairs)), key=pairs.__getitem__), dict[int, Likelihood]()
        for start in range(0, len(order), PAIRS_BETWEEN_REPORTS):
            numbers = order[start : start + PAIRS_BETWEEN_REPORTS]
            found.update(zip(numbers, self.model.score([pairs[number] for number in numbers]), strict=True))
            for number in numbers:
                if requests[number][0] is not None:
                    self.cache_hook.add_partial("loglikelihood", requests[number][0], tuple(found[number]))
            self._report(len(found), len(pairs))
        return [found[number] for number in range(len(pairs))]

    def loglikelihood_rolling(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[float]:
        context, totals = self.model.config.context, list[float]()
        for start in range(0, len(requests), TEXTS_BETWEEN_SAVES):
            batch = requests[start : start + TEXTS_BETWEEN_SAVES]
            windows = [
                [
                    make_disjoint_window(each)
                    for each in get_rolling_token_windows(ids, self.prefix_token_id, context, 1)
                ]
                for ids in (self.tok_encode(request.args[0]) for request in batch)
            ]
            found = iter(self.model.score([pair for own in windows for pair in own]))
            for request, own in zip(batch, windows, strict=True):
                totals.append(sum((next(found).logprob for _ in own), 0.0))
                self.cache_hook.add_partial("loglikelihood_rolling", request.args, totals[-1])
            self._report(len(totals), len(requests))
        return totals

    def generate_until(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[str]:
        alike: dict[str, list[int]] = {}
        for number, request in enumerate(requests):
            alike.setdefault(repr(request.args[1]), []).append(number)
        texts: dict[int, str] = {}
        for numbers in alike.values():
            model, options = self._generating(requests[numbers[0]].args[1])
            # Where the context is too short for the task, the prompt still gets half of it.
            room = max(model.config.context - options["max_new_tokens"], model.config.context // 2)
            prompts = [self.tok_encode(requests[number].args[0])[-room:] for number in numbers]
            for number, completion in zip(numbers, model.complete(prompts, **options), strict=True):
                texts[number] = completion.text
                self.cache_hook.add_partial("generate_until", requests[number].args, completion.text)
                self._report(len(texts), len(requests))
        return [texts[number] for number in range(len(requests))]

    def _generating(self, asked: dict[str, Any]) -> tuple[LanguageModel, dict[str, Any]]:
        """The model with the task's end tokens, and the options of `complete`."""
        given = {name: value for name, value in normalize_gen_kwargs(asked).items() if name != "do_sample"}
        options = {name: value for name, value in given.items() if (name, value) not in _WITHOUT_EFFECT}
        stop, most = [text for text in options.pop("until") if text], options.pop("max_gen_toks")
        if unknown := options.keys() - set(Sampler._fields):
            raise InputError(f"A task generates with {min(unknown)}, which bitnet_jax doesn't implement. Leave it out.")
        conventions, special = self.model.conventions, self.model.renderer.special_tokens
        stop_ids = conventions.stop_ids | {special[text] for text in stop if text in special}
        model = dataclasses.replace(self.model, conventions=dataclasses.replace(conventions, stop_ids=stop_ids))
        self._seed += 1
        options |= {"stop": stop, "max_new_tokens": most, "seed": self._seed, "as_replies": self._in_chat}
        return model, {"temperature": 0.0, **options}
