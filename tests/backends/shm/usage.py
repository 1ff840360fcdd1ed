import re
from pathlib import Path


def reserved_bytes(name="commbackend"):
    """The resident size of this process's mappings of the memory files whose names start so."""
    pattern = rf"memfd:{name}.*?^Rss: +(\d+) kB"
    sizes = re.findall(pattern, Path("/proc/self/smaps").read_text(), re.MULTILINE | re.DOTALL)
    return sum(map(int, sizes)) << 10
