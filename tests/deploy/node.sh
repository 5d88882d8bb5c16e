#!/usr/bin/env bash
# A whole Kubernetes cluster in one container. The programs are in /kubernetes.
set -euo pipefail
PATH=/kubernetes:$PATH
address=$(hostname -i)
pki=/etc/kubernetes/pki
admin=/etc/kubernetes/super-admin.conf

start() {
    "$@" >"/var/log/$1.log" 2>&1 &
}

# The kubelet would change these settings for the whole machine, so it gets copies. It also gets an
# empty kernel log.
for setting in /proc/sys/{vm/{overcommit_memory,panic_on_oom},kernel/{panic,panic_on_oops,keys/root_max*}}; do
    cat "$setting" >"/run/${setting##*/}"
    mount --bind "/run/${setting##*/}" "$setting"
done
ln -s /dev/null /dev/kmsg
mount --make-rshared /
# The pods need this container's control groups to be writable.
for folder in $(findmnt -nlo TARGET -t cgroup,cgroup2); do mount -o remount,bind,rw "$folder"; done
# The network leads nowhere, but services' addresses need some route.
ip route replace default dev eth0
if [ -f /sys/fs/cgroup/cgroup.controllers ]; then
    mkdir /sys/fs/cgroup/init
    echo $$ >/sys/fs/cgroup/init/cgroup.procs
    sed 's/\</+/g' /sys/fs/cgroup/cgroup.controllers >/sys/fs/cgroup/cgroup.subtree_control
fi

mkdir -p /etc/cni/net.d /etc/kubernetes
cat >/etc/cni/net.d/pods.conflist <<END
{"cniVersion": "1.0.0", "name": "pods", "plugins": [{"type": "bridge", "bridge": "pods", "mtu": 1450,
  "isDefaultGateway": true, "ipMasq": true, "ipam": {"type": "host-local", "subnet": "198.19.0.0/24"}}]}
END
cat >/etc/containerd/config.toml <<END
version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "trackyard-test/pause:latest"
disable_apparmor = true
restrict_oom_score_adj = true
cni.bin_dir = "/usr/lib/cni"
END
cat >/etc/kubernetes/kubelet.yaml <<END
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
authentication: {x509: {clientCAFile: $pki/ca.crt}}
authorization: {mode: AlwaysAllow}
clusterDNS: [$address]
clusterDomain: cluster.local
resolvConf: ""
failSwapOn: false
imageGCHighThresholdPercent: 100
evictionHard: {nodefs.available: 0%}
END
cat >/etc/kubernetes/Corefile <<END
. {
  bind $address
  kubernetes cluster.local {
    kubeconfig $admin
  }
}
END

version=$(kubeadm version --output=short)
place=(--apiserver-advertise-address="$address" --kubernetes-version="${version%%[-+]*}")
kubeadm init phase certs all "${place[@]}" --service-cidr=198.19.1.0/24
kubeadm init phase kubeconfig super-admin "${place[@]}"

start containerd
start etcd --data-dir=/dev/shm/etcd
start kube-apiserver --etcd-servers=http://127.0.0.1:2379 --advertise-address="$address" \
    --service-cluster-ip-range=198.19.1.0/24 --authorization-mode=RBAC --client-ca-file=$pki/ca.crt \
    --tls-cert-file=$pki/apiserver.crt --tls-private-key-file=$pki/apiserver.key \
    --kubelet-client-certificate=$pki/apiserver-kubelet-client.crt \
    --kubelet-client-key=$pki/apiserver-kubelet-client.key --kubelet-preferred-address-types=InternalIP \
    --service-account-issuer=test --service-account-key-file=$pki/sa.pub \
    --service-account-signing-key-file=$pki/sa.key
until kubectl --kubeconfig=$admin get --raw=/readyz; do sleep 1; done
start kube-controller-manager --kubeconfig=$admin --leader-elect=false --root-ca-file=$pki/ca.crt
start kube-scheduler --kubeconfig=$admin --leader-elect=false
start kubelet --kubeconfig=$admin --config=/etc/kubernetes/kubelet.yaml --node-ip="$address"
start kube-proxy --kubeconfig=$admin --proxy-mode=nftables --conntrack-max-per-core=0
start coredns -conf /etc/kubernetes/Corefile
touch /started
wait -n
tail -n 20 /var/log/*.log
