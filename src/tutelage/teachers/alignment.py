"""Two tokenisations of one text, cut into the shortest spans that spell the same bytes on both sides."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, groupby
from typing import NamedTuple

from tutelage.teachers.spelling import Place, Spelling


class Span(NamedTuple):
    """Positions among the student's tokens, and among the teacher's."""

    student: range
    teacher: range

    def shifted(self, student: int, teacher: int) -> "Span":
        return Span(
            *(range(side.start + by, side.stop + by) for side, by in zip(self, (student, teacher), strict=True))
        )


class Aligner:
    """`stops` maps the student's stop tokens to the teacher's. Other control tokens match by name, or not at all."""

    def __init__(self, student: Spelling, teacher: Spelling, stops: Mapping[int, int | None]) -> None:
        self.student, self.teacher = student, teacher
        named = {name: id_ for id_, name in teacher.specials.items()}
        self._controls = {id_: named.get(name) for id_, name in student.specials.items()} | dict(stops)

    def align(
        self, ids: Sequence[int], student_before: Sequence[int] = (), teacher_before: Sequence[int] = ()
    ) -> tuple[list[int], list[Span]]:
        """The teacher's tokens for the student's `ids`, and the spans. The other arguments are the two prompts."""
        after_space = self.teacher.of_all(list(teacher_before[-1:]))[-1:].isspace()
        # SentencePiece opens an answer with a space that is no part of it, unless its prompt has ended with one.
        opened = self.student.of_all(list(student_before[-1:]))[-1:].isspace()
        trim = self.student.adds_space and after_space and not opened
        theirs: list[int] = []
        spans: list[Span] = []
        for control, members in groupby(range(len(ids)), key=lambda at: ids[at] in self._controls):
            run = list(members)
            if control:
                for at in run:
                    if (mapped := self._controls[ids[at]]) is not None:
                        spans.append(Span(range(at, at + 1), range(len(theirs), len(theirs) + 1)))
                        theirs.append(mapped)
                continue
            pieces = [self.student.of(ids[at]) for at in run]
            pieces[0] = pieces[0].removeprefix(b" ") if trim and run[0] == 0 else pieces[0]
            pieces, broken = _mended(pieces)
            tokens, places = self.teacher.split(b"".join(pieces).decode(), after_space=after_space or run[0] > 0)
            found = _spans([0, *accumulate(map(len, pieces))], places)
            spans += [span.shifted(run[0], len(theirs)) for span in found if broken.isdisjoint(span.student)]
            theirs += tokens
        return theirs, spans


def _mended(pieces: list[bytes]) -> tuple[list[bytes], set[int]]:
    """The pieces with U+FFFD for each byte that is not valid UTF-8, and which of them had one."""
    whole = b"".join(pieces)
    characters = whole.decode(errors="surrogateescape")
    starts = accumulate((len(character.encode(errors="surrogateescape")) for character in characters), initial=0)
    invalid = {at for at, character in zip(starts, characters, strict=False) if "\udc80" <= character <= "\udcff"}
    mended, broken, start = list(pieces), set(), 0
    for index, piece in enumerate(pieces if invalid else ()):
        own = range(start, start := start + len(piece))
        if not invalid.isdisjoint(own):
            mended[index] = b"".join("\ufffd".encode() if at in invalid else whole[at : at + 1] for at in own)
            broken.add(index)
    return mended, broken


def _spans(edges: list[int], places: list[Place | None]) -> Iterator[Span]:
    """The student's token i holds the bytes from `edges[i]` to `edges[i + 1]`; the teacher's token j, `places[j]`.

    A span opens where both start a token. The side that ends earlier takes another, until both end together.
    """
    opened: tuple[int, int] | None = None
    i = j = reached = 0
    while i + 1 < len(edges) and j < len(places):
        place = places[j]
        if place is None or (opened and j > opened[1] and place[0] != reached):  # The teacher's text differs here.
            opened, j = None, j + (place is None)
        elif opened is None:
            opened = (i, j) if place[0] == edges[i] else None
            i, j = i + (edges[i] < place[0]), j + (place[0] < edges[i])
        elif edges[i + 1] < place[1]:
            i += 1
        elif place[1] < edges[i + 1]:
            j, reached = j + 1, place[1]
        else:
            yield Span(range(opened[0], i + 1), range(opened[1], j + 1))
            opened, i, j = None, i + 1, j + 1
