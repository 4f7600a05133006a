"""The bytes that tokens stand for. Decoding token by token would not do: a token can hold part of a character."""

import re
from itertools import accumulate
from typing import Any

Place = tuple[int, int]
"""A range of bytes."""

# Byte-level BPE writes a printable byte as itself, and the others as the characters from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + index): byte for index, byte in enumerate(sorted(set(range(0x100)) - set(_PRINTABLE)))
}


class Spelling:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, self._known = tokenizer, dict[int, bytes]()
        self._added = {id_: token.content for id_, token in tokenizer.added_tokens_decoder.items()}
        marked = {id_ for id_, token in tokenizer.added_tokens_decoder.items() if token.special}
        self.specials: dict[int, str] = {
            id_: tokenizer.convert_ids_to_tokens(id_) for id_ in sorted(marked | set(tokenizer.all_special_ids))
        }
        """Control tokens, which stand for no text."""
        self._byte_level = tokenizer.convert_tokens_to_string(["aĠĊ"]) == "a \n"
        self._anchor = self._encode("a")[0]
        self.adds_space = self.of_all(self._anchor) == b" a"
        """Whether it puts a space before any text, as SentencePiece does."""

    def of(self, id_: int) -> bytes:
        if id_ not in self._known:
            self._known[id_] = b"" if id_ in self.specials else self._spell(id_)
        return self._known[id_]

    def of_all(self, ids: list[int]) -> bytes:
        return b"".join(map(self.of, ids))

    def split(self, text: str, *, after_space: bool) -> tuple[list[int], list[Place | None]]:
        """The tokens of `text`, and the bytes of it that each spells exactly; None if the tokenizer changed them.

        A space that the tokenizer puts in front counts as no byte. It is avoided `after_space`, if that can be done.
        """
        ids, offsets = self._encode(text)
        if self.adds_space and after_space and (line := self._encode("\n")[0]):
            longer, shifted = self._encode("\n" + text)
            if longer[: len(line)] == line and self.of_all(line).endswith(b"\n"):
                ids, offsets = longer[len(line) :], [(max(a - 1, 0), b - 1) for a, b in shifted[len(line) :]]
        data, pieces = text.encode(), [self.of(id_) for id_ in ids]
        if self.adds_space and _indent(b"".join(pieces)) > _indent(data):
            pieces[0] = pieces[0].removeprefix(b" ")
        byte_at = [0, *accumulate(len(character.encode()) for character in text)]
        places: list[Place | None] = []
        cursor = 0
        for id_, piece, (first, last) in zip(ids, pieces, offsets, strict=True):
            # The offsets are in whole characters and may leave out spaces, so they only bound the search.
            start, end = byte_at[first], byte_at[last]
            near = (at for at in (cursor, end - len(piece), start) if max(cursor, start - len(piece)) <= at <= end)
            at = None if id_ in self.specials else next((at for at in near if data.startswith(piece, at)), None)
            places.append(None if at is None else (at, cursor := at + len(piece)))
        return ids, places

    def _encode(self, text: str) -> tuple[list[int], list[Place]]:
        """Text that spells out a control token stays text."""
        encoded = self._tokenizer(
            text, add_special_tokens=False, split_special_tokens=True, return_offsets_mapping=True, verbose=False
        )
        return list(encoded["input_ids"]), list(encoded.get("offset_mapping") or [])

    def _spell(self, id_: int) -> bytes:
        token: str = self._tokenizer.convert_ids_to_tokens(id_)
        if self._byte_level:
            plain = id_ in self._added or not set(token) <= _BYTE_OF.keys()
            return token.encode() if plain else bytes(_BYTE_OF[character] for character in token)
        # After other text, since a decoder drops the space at the start.
        before, text = (self._decode(ids) for ids in (self._anchor, [*self._anchor, id_]))
        byte = re.fullmatch(r"<0x([0-9A-F]{2})>", token)
        return bytes.fromhex(byte[1]) if byte and token not in text else text[len(before) :].encode()

    def _decode(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids, clean_up_tokenization_spaces=False))


def _indent(data: bytes) -> int:
    return len(data) - len(data.lstrip(b" "))
