"""From texts to rows of tokens, and from rows to a padded batch."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from umbel.common.config.data import Data
from umbel.common.errors import InputError, one_line
from umbel.common.pretrained.base import Base

DEFAULT_TOKENS = 512


class Row(NamedTuple):
    tokens: list[int]
    # How many of them are the prompt's.
    prompt: int = 0
    is_cut: bool = False


class Tokenizer:
    def __init__(self, base: Base, settings: Data) -> None:
        # Late, as it needs the transformers extra, and readers of other data import this module.
        from umbel.common.pretrained.loading import load_tokenizer, read_settings

        self.inner, self._name = load_tokenizer(base), base.name
        config = read_settings(base, "config.json")
        places = [config.get(key) for key in ("max_position_embeddings", "n_positions")]
        # The most that the model can take.
        self.limit = int(min(self.inner.model_max_length, *filter(None, places), 2**31))
        self.most = settings.max_tokens or min(DEFAULT_TOKENS, self.limit)
        if self.most > self.limit:
            raise InputError(f"data.max_tokens: {base.name} takes at most {self.limit:,}")
        if self.inner.pad_token_id is None:
            raise InputError(f"model.pretrained: {base.name} has no token to pad with")
        self.pad = int(self.inner.pad_token_id)
        if settings.chat_template and not self.inner.chat_template:
            raise InputError(f"data.chat_template: {base.name} has none; leave the key out")
        self.is_chat = bool(self.inner.chat_template) and settings.chat_template is not False
        self._end = [] if self.inner.eos_token_id is None else [int(self.inner.eos_token_id)]

    def to_classify(self, texts: Sequence[str]) -> list[Row]:
        """A long text loses its end, but keeps the special tokens around it."""
        rows = [Row(tokens or [self.pad]) for tokens in self._encode(texts)]
        long = [index for index, row in enumerate(rows) if len(row.tokens) > self.most]
        cut = self._encode([texts[index] for index in long], truncation=True, max_length=self.most)
        for index, tokens in zip(long, cut, strict=True):
            rows[index] = Row(tokens, is_cut=True)
        return rows

    def to_continue(self, texts: Sequence[str]) -> list[Row]:
        """Each ends with the token for the end of a text, from which a model learns to stop."""
        return [self._fitted([], self._ended(tokens)) for tokens in self._encode(texts)]

    def to_answer(self, prompts: Sequence[str], answers: Sequence[str]) -> list[Row]:
        """The two are tokenised apart, as the prompt is when the model writes."""
        if self.is_chat:
            turns = [self._answer_turn(*pair) for pair in zip(prompts, answers, strict=True)]
            ends = self._encode(turns, add_special_tokens=False)
        else:
            ends = [*map(self._ended, self._encode(answers, add_special_tokens=False))]
        return [self._fitted(*pair) for pair in zip(self.prompts(prompts), ends, strict=True)]

    def prompts(self, texts: Sequence[str]) -> list[list[int]]:
        """All that comes before the first token of an answer."""
        if self.is_chat:
            return self._encode([self._chat(text) for text in texts], add_special_tokens=False)
        return self._encode([f"{text}\n" for text in texts])

    def beginnings(self, texts: Sequence[str]) -> list[list[int]]:
        """Plain texts that are to go on, so without the end that some tokenizers add."""
        rows = [row[:-1] if row[-1:] == self._end else row for row in self._encode(texts)]
        return [row or self._end or [self.pad] for row in rows]

    def text_after(self, before: list[int], tokens: list[int]) -> str:
        """Decoded alone, the first of the tokens might lose its space."""
        start, whole = (
            str(
                self.inner.decode(row, skip_special_tokens=True, clean_up_tokenization_spaces=False)
            )
            for row in (before, before + tokens)
        )
        return whole[len(start) :]

    def _answer_turn(self, prompt: str, answer: str) -> str:
        before, whole = self._chat(prompt), self._chat(prompt, answer)
        if not whole.startswith(before):
            raise InputError(
                f"the chat template of {self._name} writes a prompt differently once it has an "
                "answer; set data.chat_template = false"
            )
        return whole.removeprefix(before)

    def _chat(self, *turns: str) -> str:
        roles = ("user", "assistant")
        messages = [{"role": r, "content": text} for r, text in zip(roles, turns, strict=False)]
        try:
            return str(
                self.inner.apply_chat_template(
                    messages, tokenize=False, add_generation_prompt=len(turns) == 1
                )
            )
        except Exception as error:
            raise InputError(
                f"the chat template of {self._name} fails: {one_line(str(error))}; "
                "set data.chat_template = false"
            ) from None

    def _encode(self, texts: Sequence[str], **options: bool | int) -> list[list[int]]:
        if not texts:
            return []
        return list(self.inner(list(texts), verbose=False, **options)["input_ids"])

    def _ended(self, tokens: list[int]) -> list[int]:
        return tokens if tokens[-1:] == self._end else tokens + self._end

    def _fitted(self, prompt: list[int], answer: list[int]) -> Row:
        """The prompt loses its start, down to half of the room. Then the answer loses its end."""
        room = max(self.most - len(answer), self.most // 2)
        kept = prompt[-room:]
        tokens = (kept + answer)[: self.most]
        return Row(tokens or [self.pad], len(kept), len(tokens) < len(prompt) + len(answer))


def padded(rows: Sequence[Tensor], pad: int) -> dict[str, Tensor]:
    """A model's inputs, as long as the longest row."""
    tokens = pad_sequence(list(rows), batch_first=True, padding_value=pad).long()
    lengths = torch.tensor([len(row) for row in rows])
    mask = torch.arange(tokens.shape[1]) < lengths[:, None]
    return {"input_ids": tokens, "attention_mask": mask.long()}
