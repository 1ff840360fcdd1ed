"""Starts the ranks of one host singly, each as torchrun would start it.

torchrun's agent cannot do that, since it ends all its ranks when one ends. Its rendezvous, its
processes and its log files serve as they are.
"""

import argparse
import logging
import os
import signal
import time
from pathlib import Path

from torch.distributed import TCPStore
from torch.distributed.elastic import multiprocessing as elastic
from torch.distributed.elastic.rendezvous import RendezvousParameters
from torch.distributed.elastic.rendezvous.registry import get_rendezvous_handler
from torch.distributed.run import config_from_args

from .._base.errors import ConfigError
from .._setup import replacement
from .failures import signal_group

# As under torchrun, a rank has this long to act on a signal before it is killed.
STOP_SECONDS = 30.0


class RankProcesses:
    def __init__(self, settings: argparse.Namespace) -> None:
        """Meets the job's other launchers."""
        # It would call every process "local_rank: 0".
        logging.getLogger(elastic.api.__name__).setLevel(logging.CRITICAL)
        self._settings = settings
        self._config, self._program, self._arguments = config_from_args(settings)
        config = self._config
        self.rendezvous = get_rendezvous_handler(
            RendezvousParameters(
                config.rdzv_backend,
                config.rdzv_endpoint,
                config.run_id,
                config.min_nodes,
                config.max_nodes,
                config.local_addr,
                **config.rdzv_configs,
            )
        )
        if not self.rendezvous.use_agent_store:
            raise ConfigError("--replace needs a store that the launcher keeps: use --master-addr")
        meeting = self.rendezvous.next_rendezvous()
        self.host, self.host_count = meeting.rank, meeting.world_size
        keys = [f"commbackend/ranks on host/{host}" for host in range(self.host_count)]
        meeting.store.set(keys[self.host], str(config.nproc_per_node))
        counts = [*map(int, meeting.store.multi_get(keys))]
        self.world_size = sum(counts)
        self.ranks = range(sum(counts[: self.host]), sum(counts[: self.host + 1]))
        address = meeting.bootstrap_store_info
        assert address
        self.store = TCPStore(address.master_addr, address.master_port)
        self._running: dict[int, elastic.PContext] = {}

    def start(self, rank: int, restart_count: int) -> None:
        local_rank, settings = rank - self.ranks.start, self._settings

        def streams(flag: str) -> elastic.Std:
            return elastic.to_map(elastic.Std.from_str(flag), len(self.ranks))[local_rank]

        assert self._config.logs_specs
        folder = self._config.logs_specs.root_log_dir
        folder = folder if folder == os.devnull else str(Path(folder, f"rank_{rank}"))
        self._running[rank] = elastic.start_processes(
            settings.role,
            self._program,
            {0: tuple(self._arguments)},
            {0: self._variables(rank, restart_count)},
            elastic.DefaultLogsSpecs(folder, streams(settings.redirects), streams(settings.tee)),
            {0: f"[{settings.role}{local_rank}]:"},
        )

    def collect(self) -> list[tuple[int, int, int]]:
        """The rank, pid and exit code of each process that has ended since the last call."""
        ended = []
        for rank, process in [*self._running.items()]:
            if result := process.wait(0):
                pid = self._running.pop(rank).pids()[0]
                signal_group(pid)
                ended.append((rank, pid, result.failures[0].exitcode if result.failures else 0))
        return ended

    def stop(self, number: int) -> list[tuple[int, int, int]]:
        """Ends all of them with this signal, and collects them."""
        ended = []
        for each in (number, signal.SIGKILL):
            for process in self._running.values():
                signal_group(process.pids()[0], each)
            deadline = time.monotonic() + STOP_SECONDS
            while self._running and time.monotonic() < deadline:
                time.sleep(0.02)
                ended += self.collect()
        return ended

    def _variables(self, rank: int, restart_count: int) -> dict[str, str]:
        variables = {
            **dict.fromkeys(("RANK", "ROLE_RANK"), rank),
            **dict.fromkeys(("WORLD_SIZE", "ROLE_WORLD_SIZE"), self.world_size),
            "LOCAL_RANK": rank - self.ranks.start,
            "LOCAL_WORLD_SIZE": len(self.ranks),
            "GROUP_RANK": self.host,
            "GROUP_WORLD_SIZE": self.host_count,
            "ROLE_NAME": self._settings.role,
            "MASTER_ADDR": self.store.host,
            "MASTER_PORT": self.store.port,
            "TORCHELASTIC_RUN_ID": self.rendezvous.get_run_id(),
            "TORCHELASTIC_RESTART_COUNT": restart_count,
            "TORCHELASTIC_MAX_RESTARTS": 0,
            "TORCHELASTIC_USE_AGENT_STORE": True,
            replacement.VARIABLE: 1,
        }
        return {name: str(value) for name, value in variables.items()}
