"""torchrun for the dist_*.sh scripts, without the traceback that would bury the processes' own last words."""

import os
import shlex
import sys

from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.run import main as torchrun

CLUSTER = {"NNODES": "1", "NODE_RANK": "0", "MASTER_ADDR": "127.0.0.1", "PORT": "29500"}


def launch(script: str, place_of_processes: str, caller: str, *given: str) -> int:
    stated = {name: os.environ[name] for name in (*CLUSTER, "PYTHON") if os.environ.get(name)}
    # An interrupted run prints this.
    os.environ["RCD_COMMAND"] = shlex.join([*(f"{name}={value}" for name, value in stated.items()), caller, *given])
    # MMEngine would set it to 1, and warn of that in every process.
    os.environ.setdefault("MKL_NUM_THREADS", os.environ.get("OMP_NUM_THREADS", "1"))
    cluster, arguments = CLUSTER | stated, list(given)
    options = {
        "nnodes": cluster["NNODES"],
        "node_rank": cluster["NODE_RANK"],
        "master_addr": cluster["MASTER_ADDR"],
        "master_port": cluster["PORT"],
        "nproc_per_node": arguments.pop(int(place_of_processes) - 1),
    }
    try:
        torchrun([*(f"--{name}={value}" for name, value in options.items()), script, *arguments, "--launcher=pytorch"])
    except SignalException as stop:
        return 128 + stop.sigval
    except ChildFailedError as error:
        status = error.get_first_failure()[1].exitcode
        return status if status > 0 else 128 - status
    return 0


if __name__ == "__main__":
    sys.exit(launch(*sys.argv[1:]))
