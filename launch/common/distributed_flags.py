"""Defines the flags of a multi-host job, and connects a command to that job."""

import contextlib
import os
import re
import sys
import traceback
from collections.abc import Iterator

import jax
from absl import flags

from gsat_jax.errors import InputError
from gsat_jax.runtime.distributed import gather_from_processes, is_primary_process

_HEARTBEAT_TIMEOUT_SECONDS = 30  # a process that sends no heartbeat for this long counts as failed
_ADDRESS_PATTERN = re.compile(r".+:\d{1,5}")


def define_distributed_flags(options: flags.FlagValues) -> None:
    """Adds `--coordinator`, `--num_processes` and `--process_id` to `options`."""
    coordinator_help = (
        "For a multi-host job: HOST:PORT of process 0, or auto to ask Slurm, the cloud or, with jax[k8s], Kubernetes."
    )
    flags.DEFINE_string("coordinator", None, coordinator_help, options)
    flags.DEFINE_integer("num_processes", None, "The number of processes in that job.", 1, flag_values=options)
    flags.DEFINE_integer("process_id", None, "The index of this process, from 0.", 0, flag_values=options)


@contextlib.contextmanager
def join_distributed_job(options: flags.FlagValues) -> Iterator[None]:
    """Runs its body as a process of the job that the flags name, if any. Only process 0 prints results."""
    if options.coordinator is None and options.num_processes is None and options.process_id is None:
        yield
        return
    _connect_to_coordinator(options.coordinator or "", options.num_processes, options.process_id)
    stdout_descriptor = os.dup(1)
    os.dup2(2, 1)  # the CPU collectives library logs its connections to stdout
    try:
        gather_from_processes(None)  # connects now, before any process is far enough ahead to time out
        target = stdout_descriptor if is_primary_process() else os.devnull
        with open(target, "w") as result_stream, contextlib.redirect_stdout(result_stream):  # noqa: PTH123
            yield
        gather_from_processes(None)
    except (InputError, OSError):
        raise
    except Exception:  # JAX reports a lost process as one of several exception types
        traceback.print_exc()
        print("The job has stopped. If that is because another process ended, start them all again.", file=sys.stderr)
        os._exit(1)  # a normal exit would wait for the other processes


def _connect_to_coordinator(address: str, process_count: int | None, process_index: int | None) -> None:
    is_automatic = address == "auto"
    if not is_automatic and (process_count is None or process_index is None or not _ADDRESS_PATTERN.fullmatch(address)):
        raise InputError("a job on several hosts needs --coordinator=HOST:PORT, --num_processes and --process_id.")
    if process_count is not None and process_index is not None and process_index >= process_count:
        raise InputError(
            f"--process_id={process_index} must be below --num_processes={process_count}: it counts from 0."
        )
    jax.config.update("jax_enable_preemption_service", False)  # it would install its own SIGTERM handler
    try:
        jax.distributed.initialize(
            None if is_automatic else address,
            process_count,
            process_index,
            cluster_detection_method=None if is_automatic else "deactivate",
            coordinator_bind_address=os.environ.get("JAX_COORDINATOR_BIND_ADDRESS", None if is_automatic else address),
            heartbeat_timeout_seconds=_HEARTBEAT_TIMEOUT_SECONDS,
            shutdown_timeout_seconds=_HEARTBEAT_TIMEOUT_SECONDS,
        )
    except ValueError as error:
        raise InputError(
            f"--coordinator={address} could not detect the job: {error} Kubernetes needs jax[k8s]. "
            "Or give --coordinator=HOST:PORT, --num_processes and --process_id."
        ) from None
    except jax.errors.JaxRuntimeError as error:  # such as an unreadable JAX_MTLS_KEY_FILE
        raise ConnectionError(f"could not join the job at --coordinator={address}: {error}") from None
