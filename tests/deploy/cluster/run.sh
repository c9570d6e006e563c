#!/bin/bash
# Usage, as root: run.sh FOLDER COMMAND...
# Runs COMMAND beside a new one-node cluster with the images in FOLDER/images, then removes the
# cluster. Its logs stay in FOLDER/logs. This file makes the namespaces, and node.sh fills them.
set -euo pipefail
folder=$(realpath "$1")
shift
exec 9>"$folder/lock"
flock --nonblock 9 || { echo "A cluster is already running in $folder" >&2; exit 1; }

groups=()
if [ -e /sys/fs/cgroup/cgroup.controllers ]; then
    # Under cgroup v2, a group that holds processes, as ours does, has no controllers to hand down.
    groups+=("/sys/fs/cgroup/launch-server-cluster-$$")
else
    # Below our own, so that the limits on us hold for the cluster too.
    while IFS=: read -r _ controllers path; do
        hierarchy=${controllers#name=}
        hierarchy=/sys/fs/cgroup/${hierarchy:-unified}
        if [ -d "$hierarchy" ]; then groups+=("$hierarchy${path%/}/launch-server-cluster-$$"); fi
    done </proc/self/cgroup
fi

clean_up() {
    if [ -n "$(jobs -pr)" ]; then kill -KILL $! && wait $! 2>/dev/null || true; fi
    for group in "${groups[@]}"; do
        for _ in {1..100}; do # a group is busy until its last process has gone
            [ -d "$group" ] || break
            find "$group" -depth -type d -delete 2>/dev/null || sleep 0.1
        done
        if [ -d "$group" ]; then echo "Could not remove $group" >&2; fi
    done
    rm -rf "$folder/state"
}
trap clean_up EXIT

rm -rf "$folder/state" "$folder/logs"
mkdir -m 700 "$folder/state" "$folder/logs"
(
    for group in "${groups[@]}"; do
        mkdir "$group"
        if [[ $group == /sys/fs/cgroup/cpuset/* ]]; then
            cat "$group/../cpuset.cpus" >"$group/cpuset.cpus"
            cat "$group/../cpuset.mems" >"$group/cpuset.mems"
        fi
        echo 0 >"$group/cgroup.procs"
    done
    # The kernel ends every process of the cluster when its PID 1 ends.
    exec unshare --net --mount --pid --cgroup --ipc --uts --fork --kill-child --mount-proc \
        catatonit -- bash "$(dirname "$0")/node.sh" "$folder" "$@"
) &
wait $!
