#!/usr/bin/env bash
# sbatch deploy/slurm.sh job.yaml run.dir=/shared/runs/job [key=value ...]
# From an environment that has rlsys, with a home folder that the nodes share.
#SBATCH --job-name=rlsys
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=24:00:00
# A lost node is for rlsys to deal with; ten minutes before the time limit, it saves and stops.
#SBATCH --no-kill
#SBATCH --signal=B:TERM@600
set -euo pipefail

export RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0
ray get-auth-token --generate >/dev/null

mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
port=$((20000 + SLURM_JOB_ID % 10000))
address="${nodes[0]}:$port"

on() { srun --nodes=1 --ntasks=1 --cpus-per-task="$SLURM_CPUS_ON_NODE" --nodelist="$1" "${@:2}"; }

on "${nodes[0]}" ray start --block --head --port="$port" --dashboard-host=127.0.0.1 &
for node in "${nodes[@]:1}"; do
    on "$node" ray start --block --address="$address" &
done

joined=0
for _ in {1..60}; do
    sleep 5
    joined=$(ray list nodes --address="$address" --filter=state=ALIVE --format=json 2>/dev/null | grep -o '"ALIVE"' | wc -l) || true
    if ((joined == ${#nodes[@]})); then break; fi
done
if ((joined < ${#nodes[@]})); then
    echo "error: after 5 minutes, $joined of ${#nodes[@]} nodes have joined Ray" >&2
    exit 1
fi

# The signal goes to this process, and Slurm ends Ray when it exits.
exec rlsys train "$@" "cluster.address=$address"
