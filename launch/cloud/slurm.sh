#!/usr/bin/env bash
# A template: linted, but never run on a cluster. From a clone whose .venv has ".[cuda]", on a shared file system:
#   sbatch launch/cloud/slurm.sh --data=my_data --workdir=runs/mine
# Under Slurm, JAX gives each task one GPU. Pre-empted, or a minute before its time is up, the job saves and queues again.
#SBATCH --job-name=gsat
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=1
#SBATCH --cpus-per-task=4
#SBATCH --time=01:00:00
#SBATCH --signal=TERM@60
#SBATCH --requeue
#SBATCH --open-mode=append
set -uo pipefail

srun .venv/bin/python -m launch.train --coordinator=auto "$@"
status=$?
if ((status == 143)); then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
