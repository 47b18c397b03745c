#!/usr/bin/env bash
# Two nodes of eight GPUs: tensor parallelism inside each node, fully_shard between them.
#   sbatch examples/slurm.sbatch
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --time=00:30:00
set -euo pipefail

srun python -m fusedtp build # compile first, so that no rank times out while it waits for the compiler
srun torchrun --nnodes "$SLURM_NNODES" --nproc-per-node 8 \
  --rdzv-backend c10d --rdzv-id "$SLURM_JOB_ID" \
  --rdzv-endpoint "$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1):29500" \
  examples/data_parallel.py --tp 8
