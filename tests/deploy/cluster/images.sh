#!/bin/bash
# Usage, as root in the repository's root: images.sh FOLDER [cpu-slim|cuda]
# Writes FOLDER/server.tar, the cpu image or the named one, and FOLDER/pause.tar, with no registry.
# FOLDER also keeps buildah's layers, so a second run rebuilds only what has changed.
set -euo pipefail
if [ $$ != 1 ]; then # so that no mount or process outlives the build
    exec unshare --mount --pid --fork --kill-child --mount-proc bash "$0" "$@"
fi
mkdir -p "$1/tmp"
folder=$(realpath "$1")
device=${2:-cpu}
export TMPDIR=$folder/tmp BUILDAH_ISOLATION=chroot
mount -t tmpfs tmpfs /var/lib # buildah keeps a cache there, whatever its root
export CONTAINERS_CONF=$TMPDIR/containers.conf # or it leaves a lock in /etc/cni
printf '[network]\nnetwork_config_dir = "/var/lib/networks"\n' >"$CONTAINERS_CONF"

buildah() {
    command buildah --root "$folder/layers" --runroot /var/lib/run --storage-driver overlay "$@"
}

# image NAME FOLDER [OPTION...]: an image of that folder, with buildah config's options
image() {
    local container
    container=$(buildah from scratch)
    buildah add --quiet "$container" "$2" /
    buildah config "${@:3}" "$container"
    buildah commit --quiet --rm "$container" "$1"
}

archive() {
    rm -f "$folder/$2" "$TMPDIR/$2"
    buildah push --quiet --disable-compression "$1" "docker-archive:$TMPDIR/$2:$1"
    mv "$TMPDIR/$2" "$folder"
}

if ! buildah inspect --type image localhost/debian >/dev/null 2>&1; then
    rm -rf "$TMPDIR/debian"
    debootstrap --variant=minbase bookworm "$TMPDIR/debian" >/dev/null
    rm "$TMPDIR"/debian/var/cache/apt/archives/*.deb "$TMPDIR"/debian/var/lib/apt/lists/*_*
    rm -r "$TMPDIR"/debian/usr/share/{doc,info,locale,man}/* # as in debian:bookworm-slim
    # Behind a company's proxy, the build must trust what this machine trusts.
    cp -r --parents /usr/local/share/ca-certificates "$TMPDIR/debian"
    image localhost/debian "$TMPDIR/debian" --env PATH=/usr/sbin:/usr/bin:/sbin:/bin
    rm -r "$TMPDIR/debian"
fi

if [ ! -e "$folder/pause.tar" ]; then
    install -D "$(command -v catatonit)" "$TMPDIR/pause/pause" # static, and -P only waits
    image localhost/pause:local "$TMPDIR/pause" --entrypoint '["/pause", "-P"]' --user 65535:65535
    archive localhost/pause:local pause.tar
fi

buildah build --layers --pull-never --network host --file docker/Dockerfile \
    --build-arg DEVICE="$device" --build-arg BASE_IMAGE=localhost/debian \
    --tag "localhost/launch-server:$device" --iidfile "$TMPDIR/id" . >"$folder/build.log"
if ! cmp --silent "$TMPDIR/id" "$folder/server.id"; then
    archive "localhost/launch-server:$device" server.tar
    mv "$TMPDIR/id" "$folder/server.id"
fi
