#!/bin/bash
# Usage, inside run.sh's namespaces: node.sh FOLDER COMMAND...
# Starts Kubernetes as plain processes, and then runs COMMAND with KUBECONFIG set.
set -euo pipefail
[ $PPID = 1 ] && [ "$(cat /proc/1/comm)" = catatonit ] || { echo "Use run.sh" >&2; exit 1; }
folder=$1 here=$(dirname "$(realpath "$0")")
shift
NODE=10.244.0.1 SERVICES=10.96.0.0/16 PKI=/run/pki

confine() {
    mount --bind "$folder/state" /var/lib
    mount --bind "$folder/logs" /var/log
    mount -t tmpfs tmpfs /run

    # Only net/ is ours. The kubelet insists on setting six of the host's, so it gets copies.
    mount --bind /proc/sys/net /proc/sys/net
    mount --rbind /proc/sys /proc/sys
    mount -o remount,bind,ro /proc/sys
    for name in vm/{overcommit_memory,panic_on_oom} kernel/panic{,_on_oops} kernel/keys/root_max{keys,bytes}; do
        mkdir -p "/run/sysctl/${name%/*}"
        cat "/proc/sys/$name" >"/run/sysctl/$name"
        mount --bind "/run/sysctl/$name" "/proc/sys/$name"
    done

    # Mounted anew, /sys shows our network, and each hierarchy begins at our cgroup.
    local hierarchies
    hierarchies=$(cut -d: -f2 /proc/self/cgroup | grep .) || true
    umount --recursive /sys
    mount -t sysfs -o ro sysfs /sys
    if [ -n "$hierarchies" ]; then
        mount -t tmpfs tmpfs /sys/fs/cgroup
        for controllers in $hierarchies; do
            mount --mkdir -t cgroup -o "${controllers/name=/none,name=}" cgroup \
                "/sys/fs/cgroup/${controllers#name=}"
        done
    else
        mount -t cgroup2 cgroup2 /sys/fs/cgroup
        mkdir /sys/fs/cgroup/node
        for pid in 1 $$; do echo $pid >/sys/fs/cgroup/node/cgroup.procs; done
        sed -E 's/(\w+)/+\1/g' /sys/fs/cgroup/cgroup.controllers >/sys/fs/cgroup/cgroup.subtree_control
    fi
    mount --make-rshared / # with the pods only: unshare has cut the ties to the host
}

# There is no default route: nothing in the cluster can reach anything outside it.
connect() {
    hostname localhost
    ip link set lo up
    ip link add pods up type bridge
    ip address add $NODE/24 dev pods
    ip route add $SERVICES dev pods
    # Pods reach what the command serves on loopback, such as a hub or a bucket, at this address.
    ip address add 10.244.1.1/32 dev lo
    sysctl -q net.ipv4.conf.pods.route_localnet=1
    nft 'add table ip loopback
         add chain ip loopback prerouting { type nat hook prerouting priority dstnat; }
         add rule ip loopback prerouting ip daddr 10.244.1.1 dnat to 127.0.0.1'
}

make_credentials() {
    mkdir $PKI
    openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=kubernetes -keyout $PKI/key -out $PKI/crt \
        -addext subjectAltName=IP:127.0.0.1 2>/dev/null
    local token
    token=$(openssl rand -hex 16)
    echo "$token,admin,admin,system:masters" >$PKI/tokens
    export KUBECONFIG=$PKI/kubeconfig KUBECACHEDIR=/run/kubectl HELM_CACHE_HOME=/run/helm
    (
        kubectl config set-cluster local --server https://127.0.0.1:6443 --certificate-authority $PKI/crt
        kubectl config set-credentials admin --token "$token"
        kubectl config set-context local --cluster local --user admin
        kubectl config use-context local
    ) >/dev/null
}

start() {
    "$@" >"/var/log/$1.log" 2>&1 &
}

await() {
    local deadline=$((SECONDS + 120))
    until "$@" >/var/log/await.log 2>&1; do
        if ((SECONDS > deadline)); then
            echo "Gave up on '$*'. See $folder/logs" >&2
            exit 1
        fi
        sleep 0.5
    done
}

confine
connect
make_credentials
install -D "$here/pods.conflist" /run/cni/pods.conflist

start containerd --config "$here/containerd.toml"
start etcd --data-dir /run/etcd
start kube-apiserver --etcd-servers http://127.0.0.1:2379 --service-cluster-ip-range $SERVICES \
    --bind-address 127.0.0.1 --advertise-address $NODE --kubelet-preferred-address-types Hostname \
    --tls-cert-file $PKI/crt --tls-private-key-file $PKI/key --token-auth-file $PKI/tokens \
    --authorization-mode RBAC --service-account-issuer https://kubernetes.default.svc \
    --feature-gates ImageVolume=true \
    --service-account-key-file $PKI/key --service-account-signing-key-file $PKI/key
await ctr version
for image in "$folder"/images/*.tar; do ctr --namespace k8s.io images import "$image" >/dev/null; done
await kubectl get --raw /readyz

start kube-controller-manager --kubeconfig $KUBECONFIG --leader-elect=false --secure-port 0 \
    --service-account-private-key-file $PKI/key --root-ca-file $PKI/crt \
    --flex-volume-plugin-dir /run/volume-plugins
start kube-scheduler --kubeconfig $KUBECONFIG --leader-elect=false --secure-port 0
start kubelet --kubeconfig $KUBECONFIG --config "$here/kubelet.yaml" --node-ip $NODE
# The zeros keep it from the host's connection tracking.
start kube-proxy --kubeconfig $KUBECONFIG --cluster-cidr 10.244.0.0/24 --oom-score-adj 0 \
    --conntrack-max-per-core 0 --conntrack-tcp-timeout-established 0 --conntrack-tcp-timeout-close-wait 0
start coredns -conf "$here/Corefile"
await kubectl wait --for condition=Ready node/localhost
await kubectl get serviceaccount default

"$@"
