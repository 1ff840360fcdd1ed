"""Which ranks share a host. The first rank of each is its leader, and speaks for it."""

from collections.abc import Sequence

from torch import Tensor


class Hosts:
    """The group's ranks by host, as one of them sees it."""

    def __init__(self, members: Sequence[Sequence[int]], rank: int) -> None:
        self.members = members
        self.count = len(members)
        self.sizes = [len(ranks) for ranks in members]
        self.leaders = [ranks[0] for ranks in members]
        #: Each rank's host, and its position there.
        self.places = {
            rank: (host, position)
            for host, ranks in enumerate(members)
            for position, rank in enumerate(ranks)
        }
        self.own, position = self.places[rank]
        self.neighbours = members[self.own]
        self.leads = position == 0
        #: The ranks, host by host. Staged data is in this order, so that a host's is contiguous.
        self.order = list(self.places)
        self.in_rank_order = self.order == sorted(self.order)
        self.even = len(set(self.sizes)) == 1

    def blocks(self, staged: Tensor) -> Sequence[Tensor]:
        """Each host's share of a flat tensor that has an equal part for each rank."""
        part = staged.numel() // len(self.order)
        return staged.split_with_sizes([size * part for size in self.sizes])
