#!/bin/bash
# A whole job under Slurm, for a C or Python command:
#
#   sbatch --nodes 4 --ntasks-per-node 8 examples/job.sbatch ./train --epochs 3
#
# Each task is a worker that embeds a server, and the first embeds the scheduler too. Settings such
# as SHARDVAN_SERVERS and SHARDVAN_INTERFACE are passed on. SCHEDULER_PORT fixes the scheduler's port.
#SBATCH --job-name=shardvan
set -euo pipefail

if (($# == 0)) || [[ -z ${SLURM_JOB_NODELIST-} ]]; then
    echo "usage: sbatch [OPTION...] job.sbatch COMMAND..." >&2
    exit 2
fi

# Task 0 runs on the first node. Slurm's name for a node need not resolve, but its NodeAddr does.
first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
host=$(scontrol show node "$first" | sed -n 's/.*NodeAddr=\([^ ]*\).*/\1/p')
[[ $host != *:* ]] || host="[$host]"

# Jobs that share a node get different ports, below those that the kernel gives out.
SHARDVAN_SCHEDULER=$host:${SCHEDULER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}
SHARDVAN_SECRET=${SHARDVAN_SECRET:-$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')}
SHARDVAN_EMBED=all
export SHARDVAN_SCHEDULER SHARDVAN_SECRET SHARDVAN_EMBED

exec srun --export=ALL --kill-on-bad-exit -- "$@"
