#!/bin/bash
# Four ranks on two nodes: sbatch deploy/slurm.sh examples/all_reduce.py
#SBATCH --job-name=hcomm
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --time=00:10:00
set -euo pipefail

# A secret for this job alone. It travels in the environment, since other users can read command lines.
HCOMM_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export HCOMM_TOKEN

srun --export=ALL python "$@"
