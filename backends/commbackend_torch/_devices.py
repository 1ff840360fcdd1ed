"""Which device each rank of an accelerator's group works on."""

import os
import socket

import torch

from commbackend import Backend, BackendUnavailableError


def bind_device(group: Backend) -> torch.device:
    """The one that the program has chosen, or else that of the local rank. It becomes current."""
    kind = group.device_types[0]
    runtime = torch.get_device_module(kind)
    given = group.options.get("device_id")
    chosen = given.index if given is not None and given.type == kind else None
    current = runtime.current_device() if runtime.is_initialized() else None
    # A launcher can show each rank only its own device.
    own = group.local_rank % runtime.device_count()
    # Device 0 is also current where nothing was chosen, so it stands only if no two ranks share it.
    candidates = [own if current is None else current, current or own]
    if chosen is not None:
        candidates = [chosen, chosen]

    host = os.environ.get("NCCL_HOSTID") or socket.gethostname()  # as NCCL tells hosts apart
    identities = [getattr(runtime.get_device_properties(i), "uuid", i) for i in candidates]
    offers = group.share([f"{identity} on {host}" for identity in identities])
    for index, claims in zip(candidates, zip(*offers, strict=True), strict=True):
        if len(set(claims)) == len(claims):
            runtime.set_device(index)
            return torch.device(kind, index)
    rank = next(rank for rank, claim in enumerate(claims) if claims.index(claim) != rank)
    pair = group.ranks[claims.index(claims[rank])], group.ranks[rank]
    raise BackendUnavailableError(
        f"{group.get_backend()} needs a device for each rank, but rank {pair[0]} and "
        f"rank {pair[1]} would share {claims[rank]}; start one rank per device",
        pair,
    )
