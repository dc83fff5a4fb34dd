"""Real processes in one group on this host.

`Ranks` keeps two over gloo from test to test, because their imports take many seconds. `run_script` starts two anew,
over gloo or NCCL, for what a script does at its start and at its end.
"""

import multiprocessing
import os
import pickle
import subprocess
import sys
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


def environment(rank, count):
    """Lets the ranks share one GPU. NCCL allows that only to processes that seem to be on different hosts."""
    launcher = {"RANK": str(rank), "WORLD_SIZE": str(count), "LOCAL_RANK": "0", "GLOO_SOCKET_IFNAME": "lo"}
    return launcher | {"NCCL_HOSTID": f"host-{rank}", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}


def run_script(module, arguments, device, folder, timeout):
    """Runs `python -m module` as two ranks, and gives what each printed. Fails unless both end well in time."""
    hidden_gpus = {"CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu"} if device.type == "cpu" else {}
    logs, processes = [folder / f"rank-{rank}.log" for rank in range(2)], []
    try:
        for rank, log in enumerate(logs):
            with log.open("w") as file:
                command, env = [sys.executable, "-m", module, *arguments], os.environ | environment(rank, 2)
                options = {"cwd": Path(__file__).parents[2], "stdout": file, "stderr": subprocess.STDOUT}
                processes.append(subprocess.Popen(command, env=env | hidden_gpus, **options))
        deadline = time.monotonic() + timeout
        while None in (statuses := [process.poll() for process in processes]) and time.monotonic() < deadline:
            if any(statuses):
                deadline = min(deadline, time.monotonic() + GRACE)
            time.sleep(0.1)
    finally:
        for process in processes:
            process.kill()
            process.wait()
    outputs = [log.read_text() for log in logs]
    assert statuses == [0, 0], f"the exit statuses are {statuses}, where None is a hang:\n" + "\n-----\n".join(outputs)
    return outputs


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
    os.environ.update(environment(rank, count))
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
