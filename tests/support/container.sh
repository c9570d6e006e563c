#!/bin/sh
# Usage, inside new mount and PID namespaces: container.sh ROOT UID FOLDER... -- COMMAND...
# Becomes COMMAND, run by UID under a read-only root that holds the system and the FOLDERs.
# Nothing is writable but 64 MB of shared memory.
set -eu
root=$1 uid=$2
shift 2

share() {
    mkdir -p "$root$1"
    mount --bind -o ro "$1" "$root$1"
}

mount -t tmpfs -o mode=755 tmpfs "$root"
for folder in /bin /etc /lib /lib64 /sys /usr; do
    if [ -d "$folder" ]; then share "$folder"; fi
done
while [ "$1" != -- ]; do
    share "$1"
    shift
done
shift

mkdir -p "$root/proc" "$root/tmp" "$root/dev/shm"
mount -t proc proc "$root/proc"
mount -t tmpfs -o size=64m tmpfs "$root/dev/shm"
for device in null zero random urandom; do
    touch "$root/dev/$device"
    mount --bind "/dev/$device" "$root/dev/$device"
done
mount -o remount,ro "$root"

exec chroot --userspec="$uid:$uid" --groups="$uid" "$root" "$@"
