"""Finding a rendering's images in the ids that an engine served.

A template writes one placeholder for each image, which the model's processor then expands: to
many copies of it, and in some families to tiles with tokens of their own. How many depends on the
pixels, so the expansion is read from the served ids. All around it must equal the rendering.
"""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from tokentape.model.arrays import starts_with
from tokentape.model.exchange import TokenIds
from tokentape.tokenization.templates.renderer import Rendering
from tokentape.tokenization.templates.vocabulary import Vocabulary

Range = tuple[int, int]


class Placeholders:
    def __init__(self, rendering: Rendering, vocabulary: Vocabulary, served: TokenIds) -> None:
        added = vocabulary.added
        tags = [added[tag] for tag in rendering.image_tags if tag in added]
        self.id = max(tags, key=lambda tag: np.count_nonzero(served == tag), default=-1)
        """Of the tokens that the template writes for an image, the one that is expanded."""
        self._vocabulary = vocabulary
        # No token of the conversation itself can pass for part of an image.
        used = set(np.unique(served).tolist()) if tags else ()
        own = {n for text, n in added.items() if n in used and text not in rendering.text}
        self._markers = own | {self.id}

    def ranges(self, ids: TokenIds, served: TokenIds) -> list[Range] | None:
        """Return each placeholder's range, if `served` begins with `ids` with those expanded."""
        found: list[Range] = []
        done = at = 0
        for group in self._groups(ids):
            if not starts_with(served[at:], ids[done : group[0]]):
                return None
            at += group[0] - done
            gaps = [ids[one + 1 : other].tolist() for one, other in pairwise(group)]
            if (own := _cut(self._expansion(served[at:]), gaps)) is None:
                return None
            found += [(at + start, at + end) for start, end in own]
            done, at = group[-1] + 1, found[-1][1]
        return found if starts_with(served[at:], ids[done:]) else None

    def _groups(self, ids: TokenIds) -> Iterator[list[int]]:
        """Yield the places of placeholders that have only white space between them."""
        group: list[int] = []
        for at in np.flatnonzero(ids == self.id).tolist():
            if group and not all(map(self._is_blank, ids[group[-1] + 1 : at].tolist())):
                yield group
                group = []
            group.append(at)
        if group:
            yield group

    def _expansion(self, served: TokenIds) -> list[int]:
        """Rows of tiles have line ends between them."""
        end = 0
        for at, token in enumerate(map(int, served)):
            if token in self._markers:
                end = at + 1
            elif not (end and self._is_blank(token)):
                break
        expansion: list[int] = served[:end].tolist()
        return expansion

    def _is_blank(self, token: int) -> bool:
        return self._vocabulary.pieces([token])[0].isspace()


def _cut(ids: list[int], gaps: list[list[int]]) -> list[Range] | None:
    """Part images that stand together, where the end of one meets the beginning of the next."""
    if not ids:
        return None
    seams = [[ids[-1], *gap, ids[0]] for gap in gaps]
    places = [at for at in range(len(ids)) if any(ids[at : at + len(s)] == s for s in seams)]
    # With more such places than seams, as in a run of one token, any cut would be a guess.
    if len(places) != len(seams):
        return None
    ranges, start = [], 0
    for at, seam in zip(places, seams, strict=True):
        if ids[at : at + len(seam)] != seam:
            return None
        ranges.append((start, at + 1))
        start = at + len(seam) - 1
    return [*ranges, (start, len(ids))]
