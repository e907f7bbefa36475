"""Groups of gloo processes on loopback that run the functions they are sent."""

import datetime
import multiprocessing.connection
import os
import pickle
import sys
import traceback
import warnings

import torch
import torch.distributed as dist

import torchsparsefix

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}

REAL = [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
REAL += [torch.float16, torch.bfloat16, torch.float32, torch.float64]
DTYPES = [*REAL, torch.complex64, torch.complex128]

_SECONDS = 60


def _serve(pipe, store, rank, size):
    torchsparsefix.patch()
    os.environ.update(LOOPBACK)
    warnings.filterwarnings("ignore", "Sparse")
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=2 * _SECONDS)  # so that a hang is not taken for an error
    dist.init_process_group("gloo", f"file://{store}", timeout, size, rank)
    while True:
        function, args = pickle.loads(pipe.recv_bytes())
        try:
            torch.manual_seed(0)
            function(rank, size, *args)
            pipe.send(None)
        except BaseException:
            pipe.send(f"rank {rank}: {traceback.format_exc()}")


class Ranks:
    """Starts its processes when first needed, and again after a failure."""

    def __init__(self, size, make_folder):
        self.size, self._make_folder, self._members = size, make_folder, []

    def _start(self):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["torchsparsefix"])
        store = self._make_folder() / "store"
        for rank in range(self.size):
            pipe, far_end = context.Pipe()
            process = context.Process(
                target=_serve, args=(far_end, store, rank, self.size), daemon=True
            )
            process.start()
            far_end.close()
            self._members.append((process, pipe))

    def stop(self):
        while self._members:
            process, pipe = self._members.pop()
            process.kill()
            process.join()
            pipe.close()

    def _answer(self, pipe):
        """Returns what went wrong on the rank at the far end of `pipe`, or None."""
        try:
            return pipe.recv()
        except EOFError:
            rank = [end for _, end in self._members].index(pipe)
            process, _ = self._members[rank]
            process.join(_SECONDS)
            return f"rank {rank} died with exit code {process.exitcode}"

    def run(self, function, *args):
        """Calls ``function(rank, size, *args)`` on all ranks. None may raise, hang or die."""
        if not self._members:
            self._start()
        try:
            pending = [pipe for _, pipe in self._members]
            for pipe in pending:
                pipe.send_bytes(pickle.dumps((function, args)))
            while pending:
                ready = multiprocessing.connection.wait(pending, _SECONDS)
                assert ready, f"{len(pending)} of {self.size} ranks hang"
                for pipe in ready:
                    failure = self._answer(pipe)
                    assert failure is None, failure
                    pending.remove(pipe)
        except BaseException:
            self.stop()
            raise


def small_integers(shape, dtype, seed, density=1.0):
    """Their sums and products are exact in every dtype, so results can be compared for equality."""
    generator = torch.Generator().manual_seed(seed)
    real, imag = torch.randint(1, 4, (2, *shape), generator=generator)
    values = real + 1j * imag if dtype.is_complex else real
    return (values * (torch.rand(shape, generator=generator) < density)).to(dtype)


def assert_equal(result, expected):
    torch.testing.assert_close(result, expected, rtol=0, atol=0)
