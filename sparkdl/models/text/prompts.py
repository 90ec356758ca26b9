"""The tokens of a language model's prompts and completions, in its chat template if it has one."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import pyarrow as pa

from sparkdl.errors import BadRecord, first_line
from sparkdl.models.text.tokens import read_texts, shorten, start_token

#: A conversation, as dicts of "role" and "content".
Messages = list[dict[str, str]]
Prompt = str | Messages


class Tokens(NamedTuple):
    prompt: list[int]
    #: It ends with the token that stops the model, unless it has been cut.
    completion: list[int]
    is_truncated: bool


def read_prompts(column: pa.Array) -> Sequence[Prompt]:
    if not pa.types.is_list(column.type):
        return read_texts(column, "prompt")
    if column.null_count:
        raise BadRecord("its prompt is null.")
    prompts = []
    for conversation in column:
        messages = conversation.values
        if not len(messages) or messages.null_count:
            raise BadRecord("its prompt has no messages, or a null among them.")
        roles = read_texts(messages.field("role"), "message's role")
        contents = read_texts(messages.field("content"), "message's content")
        pairs = zip(roles, contents, strict=True)
        prompts.append([{"role": role, "content": content} for role, content in pairs])
    return prompts


class PromptEncoder:
    """A prompt has the same tokens in training as in generation."""

    def __init__(self, tokenizer: Any, max_length: int) -> None:
        self._tokenizer = tokenizer
        self._max_length = max_length

    def for_generation(self, prompt: Prompt) -> Tokens:
        short = self._shortened(prompt)
        ids = self._prompt_ids(short)
        is_truncated = len(ids) > self._max_length or short != prompt
        return Tokens(self._cut_prompt(short, ids, self._max_length), [], is_truncated)

    def for_training(self, prompt: Prompt, completion: str, stops: Collection[int]) -> Tokens:
        """If the two are too long, each may keep half of the length, and what the other leaves."""
        short_prompt = self._shortened(prompt)
        short_completion = shorten(completion, self._max_length)
        prompt_ids = self._prompt_ids(short_prompt)
        completion_ids = self._completion_ids(short_prompt, prompt_ids, short_completion)
        ends = [place for place, token in enumerate(completion_ids) if token in stops]
        if self._tokenizer.chat_template and ends:
            # What a template writes after the end of a turn is never generated.
            del completion_ids[ends[-1] + 1 :]
        elif not completion_ids or completion_ids[-1] not in stops:
            completion_ids.append(self._tokenizer.eos_token_id)
        is_too_long = len(prompt_ids) + len(completion_ids) > self._max_length
        room = max(self._max_length - len(completion_ids), self._max_length // 2)
        prompt_ids = self._cut_prompt(short_prompt, prompt_ids, room)
        return Tokens(
            prompt=prompt_ids,
            completion=completion_ids[: self._max_length - len(prompt_ids)],
            is_truncated=is_too_long or short_prompt != prompt or short_completion != completion,
        )

    def _shortened(self, prompt: Prompt) -> Prompt:
        if isinstance(prompt, str):
            return shorten(prompt, self._max_length, keeps_end=True)
        return [
            each | {"content": shorten(each["content"], self._max_length, keeps_end=True)}
            for each in prompt
        ]

    def _prompt_ids(self, prompt: Prompt) -> list[int]:
        if self._tokenizer.chat_template:
            return self._ids(self._in_template(prompt))
        ids: list[int] = self._tokenizer(prompt, verbose=False)["input_ids"]
        return ids or [start_token(self._tokenizer)]

    def _completion_ids(self, prompt: Prompt, prompt_ids: list[int], completion: str) -> list[int]:
        if not self._tokenizer.chat_template:
            return self._ids(completion)
        question = self._in_template(prompt)
        whole = self._in_template(prompt, completion)
        if not whole.startswith(question):
            # This template writes a finished turn in another way than one that it asks for.
            return self._ids(completion)
        ids = self._ids(whole)
        if ids[: len(prompt_ids)] == prompt_ids:
            return ids[len(prompt_ids) :]
        # A token has joined the prompt's end to the completion, as none can in generation.
        return self._ids(whole.removeprefix(question))

    def _in_template(self, prompt: Prompt, completion: str | None = None) -> str:
        messages = _as_messages(prompt)
        if completion is not None:
            messages = [*messages, {"role": "assistant", "content": completion}]
        try:
            text: str = self._tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=completion is None
            )
        except Exception as error:
            raise BadRecord(f"the model's chat template refuses it: {first_line(error)}") from None
        return text

    def _ids(self, text: str) -> list[int]:
        return list(self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])

    def _cut_prompt(self, prompt: Prompt, ids: list[int], length: int) -> list[int]:
        """Cuts the prompt's `ids` to `length`. A chat template stays whole, if any text fits."""
        if len(ids) > length and self._tokenizer.chat_template:
            messages = self._without_old_turns(_as_messages(prompt), length)
            ids = self._with_last_message_cut(messages, length) or self._prompt_ids(messages)
        if len(ids) <= length:
            return ids
        # Many a model needs its start token.
        kept = 1 if length > 1 and ids[0] == self._tokenizer.bos_token_id else 0
        return ids[:kept] + ids[kept - length :]

    def _without_old_turns(self, messages: Messages, length: int) -> Messages:
        """A system message stays. The others go in pairs, since many templates need turns."""
        first = 1 if messages[0]["role"] == "system" else 0
        while len(messages) - first > 2 and len(self._prompt_ids(messages)) > length:
            messages = messages[:first] + messages[first + 2 :]
        return messages

    def _with_last_message_cut(self, messages: Messages, length: int) -> list[int] | None:
        """That message keeps its end. None means that nothing of it would be left."""
        *earlier, last = messages
        content = self._ids(last["content"])
        ids = self._prompt_ids(messages)
        while len(ids) > length:
            content = content[len(ids) - length :]
            if not content:
                return None
            ids = self._prompt_ids([*earlier, last | {"content": self._tokenizer.decode(content)}])
        return ids


def _as_messages(prompt: Prompt) -> Messages:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
