#!/bin/bash
# Runs one sweep on several Slurm nodes, through Ray. The arguments go to `czsl-bench run`:
#
#     sbatch examples/slurm_ray.sh --suite paper.toml
#
# Submit it with your Python environment active, from a folder that all nodes share.
# Change the sizes below, or give them to sbatch. A requeued job continues from its checkpoints.
#
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=16
#SBATCH --mem=64G
#SBATCH --gpus-per-node=4
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

seconds_to_start=600
head=$(hostname)                        # Slurm runs this script on the job's first node.
port=$((20000 + SLURM_JOB_ID % 10000))  # Another job may have a Ray on the same node.

RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_MODE=token RAY_AUTH_TOKEN
export GLIBC_TUNABLES=glibc.malloc.hugetlb=1 RAY_worker_niceness=0  # Both make the trials faster.
# Ray would start an idle worker for each core, and its own time limits are too short for a loaded node.
export RAY_enable_worker_prestart=0 RAY_prestart_worker_first_driver=0
export RAY_gcs_server_port_wait_time_s=300 RAY_worker_register_timeout_seconds=300 RAY_agent_register_timeout_ms=300000

# Ray would count the whole node's cores and memory. Slurm gives --mem in MiB; 4 GiB are kept for Ray and the command.
start_ray=(ray start --block --disable-usage-stats --num-cpus="$SLURM_CPUS_PER_TASK")
start_ray+=(--memory=$(((SLURM_MEM_PER_NODE - 4096) << 20)) --object-store-memory=1000000000)
# Since Slurm 22.05, a step may not inherit --cpus-per-task.
step=(srun --overlap --cpus-per-task="$SLURM_CPUS_PER_TASK")

steps=()  # the process ids of the steps that run Ray

# Repeats a command until it succeeds. The job fails if a step ends first, or if the time runs out.
wait_until() {
    until "$@" 2> /dev/null; do
        for pid in "${steps[@]}"; do
            if ! kill -0 "$pid" 2> /dev/null; then
                echo "Ray stopped on a node while the cluster was starting. Its messages are above." >&2
                exit 1
            fi
        done
        if ((SECONDS > seconds_to_start)); then
            echo "Ray did not start on every node in $seconds_to_start s. Check that they can reach $head:$port." >&2
            exit 1
        fi
        sleep 2
    done
}

head_is_listening() {
    : < "/dev/tcp/$head/$port"
}

all_nodes_have_joined() {
    timeout 120 python - "$head:$port" "$SLURM_JOB_NUM_NODES" <<'PYTHON'
import sys
import ray

ray.init(sys.argv[1], log_to_driver=False)
sys.exit(sum(node["Alive"] for node in ray.nodes()) < int(sys.argv[2]))
PYTHON
}

"${step[@]}" --nodes=1 --ntasks=1 --nodelist="$head" "${start_ray[@]}" --head --port="$port" --include-dashboard=false &
steps+=($!)
wait_until head_is_listening

others=$((SLURM_JOB_NUM_NODES - 1))
if ((others > 0)); then
    "${step[@]}" --nodes=$others --ntasks=$others --exclude="$head" "${start_ray[@]}" --address="$head:$port" &
    steps+=($!)
fi
wait_until all_nodes_have_joined

# With exec, the command itself gets Slurm's signals, and Slurm waits for it to end.
exec czsl-bench run --address "$head:$port" --set paths.cache="$PWD/cache" "$@"
