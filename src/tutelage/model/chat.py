"""A model's side of text: its template, its tokenizer, its stop tokens and its length. Loads no weights."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from jinja2 import TemplateError

from tutelage.errors import UsageError, require
from tutelage.model.head import Vocabulary
from tutelage.model.loading import Source, load_configs, load_tokenizer
from tutelage.tasks.types import Example, Message, Prompt


@dataclass(frozen=True)
class Style:
    """How a prompt is put to a model."""

    system_prompt: str | None = None
    raw_text: bool = False
    template_args: Mapping[str, Any] = field(default_factory=dict)

    def messages(self, prompt: Prompt) -> list[Message]:
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
        if self.system_prompt is None:
            return messages
        return [{"role": "system", "content": self.system_prompt}, *(m for m in messages if m["role"] != "system")]


class Chat:
    def __init__(self, model: Source, tokenizer: Any = None) -> None:
        config, generation = load_configs(model)
        self.tokenizer = load_tokenizer(model, tokenizer)
        self.has_template = bool(self.tokenizer.chat_template)
        self.context = _context_length(config)
        """The longest sequence that the model takes, if it has a limit."""
        ids = {id_ for id_ in self.tokenizer.get_vocab().values() if id_ < config.vocab_size}
        self.vocabulary = Vocabulary(max(ids) + 1, tuple(sorted(set(range(max(ids))) - ids)))
        stops = [self.tokenizer.eos_token_id, generation.eos_token_id]
        self.stop_ids = frozenset(id_ for stop in stops for id_ in (stop if isinstance(stop, list) else [stop])) & ids
        # What the tokenizer puts before raw text, such as BOS; what it would put after it must not end a prompt.
        bare, marked = self.tokenize("a"), self.tokenizer.encode("a")
        self._opening = marked[: marked.index(bare[0])] if bare and bare[0] in marked else []

    def tokenize(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def encode(self, prompt: Prompt, style: Style) -> list[int]:
        """The ids that precede a completion. Without a template, the messages are read as raw text."""
        messages = style.messages(prompt)
        if style.raw_text or not self.has_template:
            ids = self.tokenize("\n\n".join(text_of(message) for message in messages))
            return ids if ids[: len(self._opening)] == self._opening else self._opening + ids
        started = messages[-1]["role"] == "assistant"
        try:
            text = self.tokenizer.apply_chat_template(
                messages,
                tokenize=False,
                add_generation_prompt=not started,
                continue_final_message=started,
                **style.template_args,
            )
        except TemplateError as error:
            raise UsageError(f"The model's chat template refuses a prompt: {error}") from error
        return self.tokenize(text)

    def decode(self, ids: Sequence[int], *, special: bool = False) -> str:
        return str(self.tokenizer.decode(ids, skip_special_tokens=not special, clean_up_tokenization_spaces=False))

    def pieces(self, ids: Sequence[int]) -> list[str]:
        """The text that each token adds. A character that spans tokens belongs to the last of them."""
        pieces, context, start, known = [], 0, 0, ""
        for end in range(1, len(ids) + 1):
            text = self.decode(ids[context:end], special=True)
            if text.endswith("\ufffd") and end - start < 4 and end < len(ids):
                pieces.append("")
            else:
                pieces.append(text[len(known) :])
                context, start, known = start, end, self.decode(ids[start:end], special=True)
        return pieces

    def completion_text(self, ids: Sequence[int]) -> str:
        return self.decode(ids[:-1] if ids and ids[-1] in self.stop_ids else ids)

    def check_lengths(self, examples: Iterable[Example], style: Style, new_tokens: int, who: str) -> None:
        """Refuse prompts that leave no room for `new_tokens`."""
        if self.context is None:
            return
        room = self.context - new_tokens
        overhead = len(self.encode("a", style)) + 16
        long = []
        for example in examples:
            where, prompt = example.where, example.prompt
            # Tokenising a million prompts takes minutes, and a token is rarely shorter than a byte.
            turns = 1 if isinstance(prompt, str) else len(prompt)
            if 2 * len(repr(prompt).encode()) + overhead * turns > room:
                length = len(self.encode(prompt, style))
                long += [(where, length)] if length > room else []
        if long:
            raise UsageError(
                f"{len(long)} prompt(s) are too long for the {who}; the first ({long[0][0]}) has {long[0][1]} tokens. "
                f"It reads {self.context} tokens and max_new_tokens takes {new_tokens} of them. "
                "Shorten or remove those rows, or lower max_new_tokens."
            )

    def check_style(self, style: Style) -> None:
        template = "" if style.raw_text else str(self.tokenizer.chat_template or "")
        for name in style.template_args:
            require(name in template, f"chat_template_args has {name!r}, which the model's chat template does not use.")


def text_of(message: Message) -> str:
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


def _context_length(config: Any) -> int | None:
    length: int | None = getattr(config, "max_position_embeddings", None)
    if not length or length < 0:
        return None
    rope = getattr(config, "rope_parameters", None) or {}
    return max(length, int((rope.get("original_max_position_embeddings") or length) * (rope.get("factor") or 1)))
