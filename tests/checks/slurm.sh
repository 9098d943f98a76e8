#!/usr/bin/env bash
# Fills a demo table on a one-node Slurm, and requeues one job in mid-training.
# Needs root and Debian's slurmctld, slurmd, slurm-client, munge and iproute2.
# The cluster gets a network and processes of its own, so it is out of anyone's reach and ends with this script.
set -euo pipefail
if [ $$ != 1 ]; then exec unshare --net --uts --pid --fork --kill-child --mount-proc bash "$0"; fi
cd "$(dirname "$0")/../.."
PATH=$PWD/.venv/bin:$PATH
hostname localhost
ip link set lo up
ip address add 127.0.0.2/8 dev lo  # With 127.0.0.1 alone, getaddrinfo takes IPv4 for unconfigured.
temporary_directory=$(mktemp -d)
trap 'status=$?; [ $status = 0 ] || tail -n 20 "$temporary_directory"/*.log; rm -rf "$temporary_directory"' EXIT
export SLURM_CONF=$temporary_directory/slurm.conf
cat > "$SLURM_CONF" <<END
ClusterName=check
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket=$temporary_directory/munge.socket,cred_expire=10
StateSaveLocation=$temporary_directory/state
SlurmdSpoolDir=$temporary_directory/spool
SlurmctldPidFile=$temporary_directory/slurmctld.pid
SlurmdPidFile=$temporary_directory/slurmd.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=2
SlurmdParameters=config_overrides
MpiDefault=none
KillWait=2
NodeName=localhost NodeAddr=127.0.0.1 CPUs=2 RealMemory=8000
PartitionName=check Nodes=localhost State=UP
END
mungekey --create --keyfile "$temporary_directory/munge.key"
munged --force --foreground --key-file "$temporary_directory/munge.key" --socket "$temporary_directory/munge.socket" \
    --pid-file "$temporary_directory/munged.pid" --seed-file "$temporary_directory/munge.seed" > "$temporary_directory/munged.log" 2>&1 &
wait_until() { for _ in $(seq 1500); do eval "$1" && return; sleep 0.2; done; echo "Timed out: $1"; return 1; }
wait_until '[ -S "$temporary_directory/munge.socket" ]'
slurmctld -D > "$temporary_directory/slurmctld.log" 2>&1 &
slurmd -D -N localhost > "$temporary_directory/slurmd.log" 2>&1 &
wait_until 'sinfo --noheader --format=%T | grep -qx idle'

work=$temporary_directory/work
table=(reproduce table 1 --profile demo --tasks Hand:Print --rows ucat-srdc,supervised --workdir "$work"
    --set ucat.target.epochs=50 --set 'slurm={partition: check, time: 30, gpus: 0, cpus: 1, memory_gb: 2}')
"${table[@]}" --slurm &
command=$!
# The longest job, since a short one may finish before Slurm has killed it.
wait_until 'longest=$(grep -ls "/ucat-srdc/seed0\"" "$work"/store/*/step.json)'
key=$(basename "$(dirname "$longest")")
wait_until '[ -f "$work/store/$key/checkpoint.pt" ]'
scontrol requeue "$(squeue --noheader --format='%i %j' | grep "$key" | cut -d ' ' -f 1)"
wait $command

grep -E 'REQUEUE|Resuming' "$work/logs/$key.log"
grep -q Resuming "$work/logs/$key.log"
grep -q '"finished": true' "$work"/tables/demo/ucat-1*.json
echo "The table is finished, and the requeued job resumed from its checkpoint."
