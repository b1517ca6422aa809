#!/bin/bash
# Trains five seeds of three methods as a Slurm array, one seed in each job. The arguments go to `czsl-bench train`:
#
#     sbatch examples/slurm_array.sh --dataset mit-states
#
# Submit it with your Python environment active, from a folder that all nodes share.
# Change the methods and sizes below. A requeued job continues from its checkpoint.
#
#SBATCH --array=0-14
#SBATCH --cpus-per-task=8
#SBATCH --mem=32G
#SBATCH --gpus-per-node=1
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

# The array needs one job for each method and seed.
methods=(compcos oadis my-idea)
seeds=5

method=${methods[SLURM_ARRAY_TASK_ID / seeds]}
seed=$((SLURM_ARRAY_TASK_ID % seeds))
exec czsl-bench train --method "$method" --seed "$seed" --set paths.cache="$PWD/cache" "$@"
