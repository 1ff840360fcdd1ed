"""SGLang's CPU platform, with commbackend in place of Gloo."""

from sglang.srt.platforms.cpu import CpuSRTPlatform


class Platform(CpuSRTPlatform):  # type: ignore[misc]
    def get_torch_distributed_backend_str(self) -> str:
        return "commbackend"
