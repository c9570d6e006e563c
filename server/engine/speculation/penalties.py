"""Penalties in a step that checks drafts. A row counts the draft up to its own token."""

from collections.abc import Callable

from torch import Tensor

from server.engine.batch import Row
from server.engine.sampling.penalties import UNUSED, Edit, count_in_copies
from server.engine.transfer import Upload


class DraftEdit(Edit):
    """Each row edits a copy of its request's list. The last row that stands writes its own back."""

    def __init__(
        self,
        table: Tensor,
        ints: Callable[[], Tensor],
        penalties: Callable[[], Tensor],
        rows: list[Row],
        upload: Upload,
    ) -> None:
        super().__init__(table, ints, penalties)
        firsts: list[int] = []  # for each row, the first of its request
        drafts: list[list[int]] = []  # and the draft up to its token
        for place, row in enumerate(rows):
            firsts.append(firsts[-1] if row.is_draft else place)
            drafts.append([*drafts[-1], *row.tokens] if row.is_draft else [])
        self._depth = depth = max(map(len, drafts))
        self._drafts = upload.ints([t for own in drafts for t in (*own, *[UNUSED] * depth)[:depth]])
        # The row whose pick each of those tokens must match.
        self._judges = upload.ints(
            [min(first + n, place) for place, first in enumerate(firsts) for n in range(depth)]
        )
        self._firsts, self._heads = upload.ints(firsts), upload.ints(sorted(set(firsts)))

    def count(self, sampled: Tensor) -> None:
        sampled, drafts, heads = sampled[self._places], self._drafts(), self._heads()
        count_in_copies(self._copies, sampled)
        matches = (drafts == UNUSED) | (drafts == sampled[self._judges(), 0])
        stands = matches.view(-1, self._depth).all(1).int()
        standing = stands.new_zeros(len(stands)).index_add_(0, self._firsts(), stands)
        self._table[self._indices[heads, 0]] = self._copies[heads + standing[heads] - 1]

    def _lists(self) -> Tensor:
        self._copies = super()._lists()
        for column in self._drafts().view(-1, self._depth).split(1, 1):
            count_in_copies(self._copies, column)
        return self._copies
