"""torch's NCCL backend, as this release of torch has it, over Gloo and the stand-in device."""

import collections
import threading

import stand_in_device as device
import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from commbackend_torch import TorchNCCLBackend

#: Whether this torch's NCCL backend is the second implementation, as from 2.16.
IS_NCCL2 = getattr(dist, "ProcessGroupNCCL", 1) is getattr(c10d, "ProcessGroupNCCL2", 2)
#: Each launch of this rank: the group's name, the methods in it, and whether it was async.
launches = []


class PlainOptions:
    """For a build of torch without NCCL."""

    is_high_priority_stream, group_name, global_ranks_in_group = False, "", ()


class Launch:
    """Gloo's calls, and what follows them. Gloo ends a transfer only in `wait`, so a poll waits."""

    def __init__(self, steps):
        self._steps, self._error = collections.deque(steps), None
        self._thread, self._lock = None, threading.Lock()

    def is_over(self):
        if self._steps and not self._thread:
            self._thread = threading.Thread(target=self.finish, daemon=True)
            self._thread.start()
        return not self._steps

    def finish(self):
        with self._lock:
            try:
                while self._steps:
                    self._steps[0]()
                    self._steps.popleft()
            except RuntimeError as error:
                self._error = error
                self._steps.clear()

    def raise_its_error(self):
        if self._error:
            raise self._error


class Work:
    def __init__(self, launch, stream, outputs):
        self._launch, self._outputs, self._event = launch, outputs, device.Event()
        self._event.record(stream)
        device.note_writes(outputs, self._event)

    def is_completed(self):
        return self._event.query()

    def wait(self):
        self._launch.finish()  # the CPU's arithmetic will not wait
        self._launch.raise_its_error()
        self._event.wait(device.current_stream())

    def get_future(self):
        with device.stream(device.Queue()):
            self.wait()
            (future := device.Future()).set_result(self._outputs)
        return future


class StandInNCCL:
    Options = getattr(getattr(dist, "ProcessGroupNCCL", None), "Options", PlainOptions)

    def __init__(self, store, rank, size, options, *bound):
        assert len(bound) == IS_NCCL2
        self._gloo = dist.ProcessGroupGloo(store, rank, size, options._timeout)
        self._rank, self._size, self.options = rank, size, options
        self._stream = device.Stream(priority=-1 if options.is_high_priority_stream else 0)
        self._is_connected, self._window, self._latest = False, None, Launch([])

    def __getattr__(self, name):
        if name not in ("abort", "shutdown", "set_timeout", "_set_default_timeout"):
            raise AttributeError(name)
        return getattr(self._gloo, name)

    def eager_connect_single_device(self, bound):
        self._is_connected = True

    def supports_tensor_alloc(self, bound):
        return False

    def allreduce(self, tensors, options):
        return self._collective("allreduce", options, tensors, self._combine(tensors[0], options))

    def reduce(self, tensors, options):
        is_root = options.rootRank == self._rank
        steps = self._combine(tensors[0] if is_root else tensors[0].clone(), options)
        return self._collective("reduce", options, tensors, steps)

    def _reduce_scatter_base(self, output, input, options):
        return self.reduce_scatter([output], [[input]], options)

    def reduce_scatter(self, outputs, inputs, options):
        def steps():
            yield from self._combine(whole := torch.cat(inputs[0]), options)
            own = whole.view(self._size, whole.numel() // self._size)[self._rank]
            # NCCL's fault before 2.29.7.
            end = -1 if self._size == 1 and options.reduceOp == dist.ReduceOp.AVG else None
            yield lambda: outputs[0][:end].copy_(own[:end])

        return self._collective("reduce_scatter", options, outputs, steps())

    def broadcast(self, tensors, options):
        def steps():
            yield self._gloo.broadcast(tensors, options).wait

        return self._collective("broadcast", options, tensors, steps())

    def _allgather_base(self, output, input, options):
        return self.allgather([output.view(self._size, input.numel()).unbind()], [input], options)

    def allgather(self, outputs, inputs, options):
        steps = self._trade(outputs[0], inputs * self._size)
        return self._collective("allgather", options, outputs[0], steps)

    def alltoall_base(self, output, input, output_sizes, input_sizes, options):
        sides = (side.view(self._size, side.numel() // self._size) for side in (output, input))
        return self.alltoall(*(side.unbind() for side in sides), options)

    def alltoall(self, outputs, inputs, options):
        return self._collective("alltoall", options, outputs, self._trade(outputs, inputs))

    def send(self, tensors, peer, tag):
        self._window.append(("send", [], [self._gloo.send(tensors, peer, tag).wait]))

    def recv(self, tensors, peer, tag):
        self._window.append(("recv", tensors, [self._gloo.recv(tensors, peer, tag).wait]))

    def _start_coalescing(self):
        assert self._window is None
        self._window = []

    def _end_coalescing(self):
        window, self._window = self._window, None
        return self._launch(window, True)

    def _combine(self, tensor, options):
        # Gloo's own MIN and MAX can drop a NaN, which `commbackend check` refuses on the CPU.
        for op, extreme in (dist.ReduceOp.MIN, torch.amin), (dist.ReduceOp.MAX, torch.amax):
            if options.reduceOp == op:
                rows = tensor.new_empty(self._size, tensor.numel())
                yield from self._trade(rows.unbind(), [tensor.view(-1)] * self._size)
                yield lambda rows=rows, extreme=extreme: tensor.view(-1).copy_(extreme(rows, 0))
                return
        gloos = c10d.AllreduceOptions()
        is_mean = options.reduceOp == dist.ReduceOp.AVG
        gloos.reduceOp = dist.ReduceOp.SUM if is_mean else options.reduceOp
        yield self._gloo.allreduce([tensor], gloos).wait
        if is_mean:
            yield lambda: tensor.div_(self._size)

    def _trade(self, outputs, inputs):
        whole = outputs[0].new_empty(sum(counts := [output.numel() for output in outputs]))
        splits = [input.numel() for input in inputs]
        yield self._gloo.alltoall_base(whole, torch.cat(inputs), counts, splits).wait
        for output, part in zip(outputs, whole.split(counts), strict=True):
            yield lambda output=output, part=part: output.copy_(part)

    def _collective(self, name, options, outputs, steps):
        """`steps` is lazy, since a communicator begins a call only after the one before."""
        assert all(tensor.is_contiguous() for tensor in outputs)
        self._latest.finish()
        call = name, outputs, [*steps]
        if self._window is not None and not IS_NCCL2:
            return self._window.append(call)
        work = self._launch([call], options.asyncOp)
        return work if options.asyncOp else work.wait()

    def _launch(self, calls, is_async):
        assert self._is_connected
        launches.append((self.options.group_name, [name for name, _, _ in calls], is_async))
        stream = self._stream if is_async else device.current_stream()
        self._latest = launch = Launch(step for _, _, steps in calls for step in steps)
        stream.follow(device.current_stream())
        stream.after |= {launch}
        return Work(launch, stream, [tensor for _, outputs, _ in calls for tensor in outputs])


def install():
    """In a rank, before it makes a group."""
    dist.ProcessGroupNCCL = StandInNCCL
    if IS_NCCL2:
        c10d.ProcessGroupNCCL2 = StandInNCCL
    torch.get_device_module = lambda kind=None: device
    torch.futures.Future = device.Future


class NCCLOnGloo(TorchNCCLBackend):
    device_types = ("cpu",)

    @classmethod
    def unavailable_reason(cls):
        return None

    def _bind_device(self):
        return torch.device("cpu")


class BoundNCCLOnGloo(NCCLOnGloo):
    """It also answers for CUDA, so that torch can bind its groups to a device."""

    device_types = ("cpu", "cuda")
