"""vLLM's CPU platform, with commbackend in place of its shared memory and of Gloo."""

from typing import Any

from vllm.platforms import cpu_platform_plugin
from vllm.utils.import_utils import resolve_obj_by_qualname

from .._base.errors import ConfigError

# vLLM swallows what an entry point raises, but not what this import does.
if (_default := cpu_platform_plugin()) is None:
    raise ConfigError("VLLM_PLUGINS names commbackend, which needs a build of vLLM for the CPU")
# With zentorch it is a subclass of CpuPlatform, whose kernels must stay.
_DefaultPlatform: Any = resolve_obj_by_qualname(_default)


class Platform(_DefaultPlatform):  # type: ignore[misc]
    dist_backend = "commbackend"

    @classmethod
    def get_device_communicator_cls(cls) -> str:
        return f"{__package__}._vllm_communicator.Communicator"
