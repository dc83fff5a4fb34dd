"""Real processes in one gloo group on this host, which outlive a test because their imports take many seconds."""

import multiprocessing
import os
import pickle
import tempfile
import time
import traceback
from multiprocessing.connection import wait
from pathlib import Path

import torch

# A call may have to compile kernels.
TIMEOUT = 600 if torch.cuda.is_available() else 180
# Once a rank has raised, one that stays silent for this long is taken to wait for it in a collective.
GRACE = 20


class Ranks:
    """Runs a module-level function on every rank. Its arguments and results are pickled."""

    def __init__(self, count=2):
        self.count = count
        self._processes, self._pipes, self._folder = [], [], None

    def run(self, function, *args, **kwargs):
        """The results in the order of the ranks. If any raised, the first of their exceptions is raised here."""
        outcomes = self.outcomes(function, *args, **kwargs)
        for outcome in outcomes:
            if isinstance(outcome, BaseException):
                raise outcome
        return outcomes

    def outcomes(self, function, *args, **kwargs):
        """Each rank's result or exception. A rank that hangs or dies fails the test, and the next call starts anew."""
        call = pickle.dumps((os.environ.get("DS_OPS_BACKEND"), pickle.dumps((function, args, kwargs))))
        if not self._processes:
            self._start()
        try:
            for pipe in self._pipes:
                pipe.send_bytes(call)
            outcomes = self._collect()
        except BaseException:
            self.close()
            raise
        if 0 < sum(isinstance(outcome, BaseException) for outcome in outcomes) < self.count:
            self.close()  # their collectives may be out of step
        return outcomes

    def close(self):
        for process, pipe in zip(self._processes, self._pipes, strict=True):
            process.kill()
            process.join()
            pipe.close()
        if self._folder:
            self._folder.cleanup()
        self._processes, self._pipes, self._folder = [], [], None

    def _start(self):
        self._folder = tempfile.TemporaryDirectory(prefix="ranks-")
        store = Path(self._folder.name, "store").as_uri()
        # A server imports once for all ranks. With a GPU it cannot, since CUDA does not survive a fork.
        context = multiprocessing.get_context("spawn" if torch.cuda.is_available() else "forkserver")
        context.set_forkserver_preload(["ds_ops.inject", "deepspeed.sequence.layer", "pytest"])
        for rank in range(self.count):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(theirs, rank, self.count, store), daemon=True)
            process.start()
            theirs.close()
            self._processes.append(process)
            self._pipes.append(ours)

    def _collect(self):
        silent = {pipe: rank for rank, pipe in enumerate(self._pipes)}
        outcomes, error = [None] * self.count, None
        deadline = time.monotonic() + TIMEOUT
        while silent:
            ready = wait(list(silent), max(deadline - time.monotonic(), 0))
            if not ready:
                raise AssertionError(f"ranks {list(silent.values())} hang") from error
            for pipe in ready:
                rank = silent.pop(pipe)
                try:
                    outcomes[rank] = pickle.loads(pipe.recv_bytes())
                except (EOFError, ConnectionError):
                    raise AssertionError(f"rank {rank} died") from error
                if isinstance(outcomes[rank], BaseException) and error is None:
                    error = outcomes[rank]
                    deadline = min(deadline, time.monotonic() + GRACE)
        return outcomes


def _serve(pipe, rank, count, store):
    _join(rank, count, store)
    while True:
        try:
            backend, call = pickle.loads(pipe.recv_bytes())
        except EOFError:
            return
        os.environ.pop("DS_OPS_BACKEND", None)
        if backend is not None:
            os.environ["DS_OPS_BACKEND"] = backend
        try:
            function, args, kwargs = pickle.loads(call)
            reply = pickle.dumps(function(*args, **kwargs))
        except BaseException as error:  # pytest's failures are not Exceptions
            reply = _pickled_error(error, rank)
        pipe.send_bytes(reply)


def _join(rank, count, store):
    # Every rank is local rank 0, so that they share one GPU.
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(count), LOCAL_RANK="0", GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)

    import deepspeed
    from deepspeed.comm import custom_collective

    # DeepSpeed would spend minutes on building all-reduces of its own, for CPUs and for a pair of GPUs.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    custom_collective._state["failed"] = True
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False, init_method=store, rank=rank, world_size=count)


def _pickled_error(error, rank):
    trace = f"on rank {rank}:\n{''.join(traceback.format_exception(error))}"
    error.add_note(trace)
    try:
        reply = pickle.dumps(error)
        pickle.loads(reply)
    except Exception:
        return pickle.dumps(RuntimeError(trace))
    return reply
