"""Tokenizes many small files in groups, each with one memo and one pack of shards."""

import contextlib
from collections.abc import Callable, Sequence

from weightline.base.errors import InputError
from weightline.base.hashing import fingerprint
from weightline.base.progress import working
from weightline.job.build_context import BuildContext
from weightline.ml.data.indexed import encode_index, lengths_between
from weightline.ml.data.node_group import NodeGroup
from weightline.ml.data.pretraining.token_batches import BatchEncoder
from weightline.ml.data.split import Group, Part, small_groups
from weightline.store.shared import Memo
from weightline.store.storage import in_parallel

_MOST_TOKENS = 1 << 25  # A group is kept in memory, and its files may be compressed.


class SmallParts:
    """Each part still has a shard of its own, so a data set's digest does not tell of packs."""

    def __init__(
        self,
        parts: Sequence[Part],
        work: BuildContext,
        nodes: NodeGroup,
        batches: BatchEncoder,
        shard_tokens: int,
    ) -> None:
        self._work, self._nodes, self._batches = work, nodes, batches
        self._shard_tokens = shard_tokens
        groups = small_groups(parts)
        self._groups = {part.file.path: group for group in groups for part in group.parts}
        self._memos: dict[str, Memo | None] = {}

    def shards(
        self, parts: Sequence[Part], side_by_side: Callable[..., list[Memo]]
    ) -> list[Memo | None]:
        """None for a part that must be tokenized by itself. Every node must make the call."""
        paths = [part.file.path for part in parts]
        new = (self._groups[p] for p in paths if p in self._groups and p not in self._memos)
        groups = list({id(group): group for group in new}.values())
        recalled = self._nodes.divide(
            lambda some: in_parallel(self._recall, some), groups, lambda _: 1
        )
        missing = [group for group, memo in zip(groups, recalled, strict=True) if memo is None]

        def make(some: list[Group]) -> list[Memo]:
            with working("tokenizing", len(some), "groups of small files") as work:
                make_one = work.counting(self._make)
                return side_by_side(lambda group, _: make_one(group), some)

        made = iter(self._nodes.divide(make, missing, lambda group: group.size))
        for group, memo in zip(groups, recalled, strict=True):
            self._share_out(group, memo or next(made))
        return [self._memos.get(path) for path in paths]

    def _share_out(self, group: Group, memo: Memo) -> None:
        files = iter(memo.files)
        for part, counts in zip(group.parts, memo.details["parts"], strict=True):
            self._memos[part.file.path] = None
            if counts:
                self._memos[part.file.path] = Memo(
                    files=[next(files), next(files)] if counts[0] else [],
                    details={"tokens": counts[0], "documents": counts[1]},
                )

    def _key(self, group: Group) -> str:
        tokenizer = self._batches.identity
        return fingerprint(["small shards", 1, self._shard_tokens, tokenizer, group.identity])

    def _recall(self, group: Group) -> Memo | None:
        self._work.report.advance()
        return self._work.shared.recall(self._key(group))

    def _make(self, group: Group) -> Memo:
        counts: list[tuple[int, int] | None] = [None] * len(group.parts)
        contents, room = [], _MOST_TOKENS
        for number, part in enumerate(group.parts):
            # The fault is raised when the part is tokenized by itself, unless `max_tokens` ends
            # the data before it.
            with contextlib.suppress(InputError):
                if whole := self._batches.of_small_text(part, min(room, self._shard_tokens)):
                    lengths = lengths_between(whole.ends, len(whole.ids))
                    counts[number], room = (len(whole.ids), len(lengths)), room - len(whole.ids)
                    if len(whole.ids):
                        index = encode_index(self._batches.dtype, lengths)
                        contents += [("shard.bin", whole.ids.tobytes()), ("shard.idx", index)]
        memo = Memo(files=self._work.shared.add_together(contents), details={"parts": counts})
        self._work.shared.remember(self._key(group), memo)
        return memo
