"""This task's place in a Slurm job step."""

import glob
import re
from collections.abc import Mapping

from charm_cli._base.errors import UsageError

NEEDED = ("SLURM_JOB_ID", "SLURM_STEP_NODELIST", "SLURM_NTASKS", "SLURM_PROCID", "SLURM_LOCALID")


def task_count(variables: Mapping[str, str]) -> int:
    if not all(name in variables for name in NEEDED):
        raise UsageError("--slurm found no Slurm job step; launch the command with srun")
    return int(variables["SLURM_NTASKS"])


def own_gpus(variables: Mapping[str, str]) -> list[int] | None:
    """The indices of the visible GPUs that this task should use, or None to leave it to JAX.

    By itself JAX takes the one GPU whose index is the task's on its node. That wastes GPUs if a
    node has one task, and fails if Slurm has bound each task to a single GPU.
    """
    on_node = int(variables.get("SLURM_GPUS_ON_NODE", 0))
    if listed := variables.get("CUDA_VISIBLE_DEVICES") or variables.get("ROCR_VISIBLE_DEVICES"):
        visible = len(listed.split(","))
    else:
        visible = on_node or len(glob.glob("/dev/nvidia[0-9]*"))
    if not visible or "JAX_LOCAL_DEVICE_IDS" in variables:
        return None
    asked = re.search(r"(\d+)$", variables.get("SLURM_GPUS_PER_TASK", "")) or re.search(
        r"gpu(?::[^,=]+)?[=:](\d+)(?:,|$)", variables.get("SLURM_TRES_PER_TASK", "")
    )
    if visible == 1 or visible < on_node or (asked and visible == int(asked[1])):
        return list(range(visible))
    tasks = _tasks_here(variables)
    share, left = divmod(visible, tasks)
    if left:
        raise UsageError(
            f"--slurm: {tasks} tasks on a node can't share its {visible} GPUs evenly;"
            f" give --ntasks-per-node 1 or {visible}"
        )
    first = share * int(variables["SLURM_LOCALID"])
    return list(range(first, first + share))


def _tasks_here(variables: Mapping[str, str]) -> int:
    """The number of tasks on this node. Slurm lists all the nodes' counts as in ``8(x3),4``."""
    listed = variables.get("SLURM_STEP_TASKS_PER_NODE") or variables.get("SLURM_TASKS_PER_NODE")
    if not listed:
        nodes = variables.get("SLURM_STEP_NUM_NODES") or variables.get("SLURM_NNODES", "1")
        return -(-task_count(variables) // int(nodes))
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", listed)
    each = [int(tasks) for tasks, nodes in runs for _ in range(int(nodes or 1))]
    return each[int(variables.get("SLURM_NODEID", 0))]
