"""A backend over Unix sockets. It only sends and receives: commbackend derives every other op."""

import contextlib
import ctypes
import socket
import struct
import tempfile
import threading
from collections import Counter, defaultdict
from concurrent.futures import Future, ThreadPoolExecutor, wait

from commbackend import Backend, MismatchError
from commbackend.plugin import Transfer, parse_size

HEADER = struct.Struct("qq")  # a message's tag and length


class Pending(Transfer):
    def __init__(self, group, future, broken):
        self.group, self.future, self.broken = group, future, broken

    def wait(self):
        # On these two built-in errors, commbackend finds the rank at fault.
        if not wait([self.future, self.broken], self.group.timeout, "FIRST_COMPLETED").done:
            raise TimeoutError(f"no answer within {self.group.timeout:g} s")
        if not self.future.done():
            raise ConnectionError("the socket has closed")
        self.future.result()


class SocketBackend(Backend):
    option_parsers = {"buffer": parse_size}  # noqa: RUF012
    unsupported = {"any_source": "each peer has a socket of its own"}  # noqa: RUF012
    links = {}  # noqa: RUF012  # do_close also follows a failed do_connect

    def do_connect(self):
        self.links, self.mail, self.receives = {}, {}, Counter()
        self.writer, self.broken = ThreadPoolExecutor(1), defaultdict(Future)
        with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as listener:
            listener.bind(f"{folder}/socket")
            listener.listen(self.size)
            for peer, path in enumerate(self.share(listener.getsockname())[: self.rank]):
                self.links[peer] = socket.socket(socket.AF_UNIX)
                self.links[peer].connect(path)
                self.links[peer].sendall(HEADER.pack(self.rank, 0))
            self.share("dialled")  # so no accept can hang
            for _ in range(self.rank + 1, self.size):
                link = listener.accept()[0]
                self.links[HEADER.unpack(link.recv(HEADER.size, socket.MSG_WAITALL))[0]] = link
        for peer, link in self.links.items():
            link.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, self.options.get("buffer", 65536))
            arguments = (peer, link.makefile("rb"), self.broken[peer])
            threading.Thread(target=self.read, args=arguments, daemon=True).start()

    def do_isend(self, tensor, dst, tag):
        data = ctypes.string_at(tensor.data_ptr(), tensor.nbytes)
        sent = self.writer.submit(self.links[dst].sendall, HEADER.pack(tag, len(data)) + data)
        return Pending(self, sent, Future())

    def do_irecv(self, tensor, src, tag, at_most=False):
        self.receives[src, tag] += 1  # the n-th receive takes the n-th message
        key, filled = (src, tag, self.receives[src, tag]), Future()

        def fill(arrival):
            data = self.mail.pop(key).result()
            if len(data) > tensor.nbytes or (len(data) < tensor.nbytes and not at_most):
                text = f"rank {self.ranks[src]} sent {len(data)} bytes, not {tensor.nbytes}"
                return filled.set_exception(MismatchError(text, [self.ranks[src]]))
            filled.set_result(ctypes.memmove(tensor.data_ptr(), data, len(data)))

        self.mail.setdefault(key, Future()).add_done_callback(fill)
        return Pending(self, filled, self.broken[src])

    def do_abort(self, cause):
        for link in self.links.values():
            with contextlib.suppress(OSError):
                link.shutdown(socket.SHUT_RDWR)  # wakes the readers at both ends

    def do_close(self):
        self.do_abort(None)
        for link in self.links.values():
            link.close()

    def read(self, peer, stream, broken):
        arrivals = Counter()
        with contextlib.suppress(OSError), stream:
            while len(header := stream.read(HEADER.size)) == HEADER.size:
                tag, length = HEADER.unpack(header)
                if len(data := stream.read(length)) == length:
                    arrivals[tag] += 1
                    self.mail.setdefault((peer, tag, arrivals[tag]), Future()).set_result(data)
        broken.set_result(None)
