#!/bin/bash
# Usage: inside.sh KIND FILES [RESULTS]
# try.sh runs this on a lab node, whose namespaces, cgroups and disk go with the lab.
set -euo pipefail
kind=$1 files=$2 results=${3:-} here=$(dirname "$0")
[ -e /etc/cni/net.d/10-lab.conflist ] || { echo "This is not a lab node: run try.sh" >&2; exit 2; }
# shellcheck source=test/kind/specs.sh
. "$here/../specs.sh"
export KIND_EXPERIMENTAL_PROVIDER=podman

begin() { step=$1 && echo "== $(date +%T) $step"; }
show() { echo "--- $*" && timeout 60 "$@" 2>&1 | tail -n 40 | cut -c1-400; }
node=(podman exec kind-control-plane)
kubectl=("${node[@]}" kubectl)
explain() {
	local status=$?
	set +e
	[ -z "$results" ] || timeout 5m "$kind" export logs "$results/logs"
	[ $status != 0 ] || return 0
	[ ! -e /var/log/kind.log ] || show cat /var/log/kind.log
	show podman ps --all
	show podman logs kind-control-plane
	show "${node[@]}" systemctl --failed --no-pager
	show "${node[@]}" journalctl --no-pager --unit=containerd
	show "${node[@]}" journalctl --no-pager --unit=kubelet
	show "${node[@]}" keelson pods
	show "${kubectl[@]}" get nodes,pods --all-namespaces
	echo "STOPPED, with status $status, at: $step"
}
trap explain EXIT
overlay() {
	mkdir -p "/mnt/$1"/{upper,work} "$3"
	mount -t overlay overlay -o "lowerdir=$2,upperdir=/mnt/$1/upper,workdir=/mnt/$1/work" "$3"
}

begin "setting podman up"
overlay usr "$files/podman/usr:/usr" /usr
mkdir -p /lib/modules /etc/containers /run/lock
rm /etc/cni/net.d/*
ulimit -n "$(ulimit -Hn)"
echo '{"default": [{"type": "insecureAcceptAnything"}]}' >/etc/containers/policy.json
printf '[storage]\ndriver = "overlay"\nrunroot = "/run/containers"\ngraphroot = "/var/lib/containers"\n' >/etc/containers/storage.conf
# Limits cannot be raised without CAP_SYS_RESOURCE.
processes=$(ulimit -Hu | sed s/unlimited/-1/)
cat >/etc/containers/containers.conf <<END
[containers]
default_ulimits = ["nofile=$(ulimit -n):$(ulimit -n)", "nproc=$processes:$processes"]
log_driver = "k8s-file"
[engine]
cgroup_manager = "cgroupfs"
events_logger = "file"
image_copy_tmp_dir = "/tmp"
helper_binaries_dir = ["/usr/lib/podman"]
lock_type = "file"
runtime = "runc"
runtimes.runc = ["$(command -v runc)"]
[network]
network_backend = "netavark"
END
# Otherwise podman's masquerade would apply to what one node sends to another's pods.
echo 0 >/proc/sys/net/bridge/bridge-nf-call-iptables
podman info --format '{{.Version.Version}} {{.Host.CgroupsVersion}} {{.Store.GraphDriverName}}'
podman network create kind

begin "importing the node image"
root=/mnt/node
overlay image "$files/root" $root
# The bridge network stands in for kindnet, whose image cannot be pulled.
cp "$here/../../../deploy/bridge-rbac.yaml" $root/kind/manifests/default-cni.yaml
sh "$here/../convert.sh" $root
sed -i '/^KUBELET_EXTRA_ARGS=/s/$/ --pod-network=bridge --oom-score-adj=0 --max-open-files=20000/' $root/etc/default/kubelet
echo 'oomScoreAdj: 0' >>$root/etc/keelson/proxy.yaml
sed -i 's/restrict_oom_score_adj = false/restrict_oom_score_adj = true/' $root/etc/containerd/config.toml
# The specs' images come from the lab's registry.
cp -r /etc/containerd/certs.d $root/etc/containerd/
printf '[plugins."io.containerd.grpc.v1.cri".registry]\nconfig_path = "/etc/containerd/certs.d"\n' >>$root/etc/containerd/config.toml
install -m 755 "$here/entrypoint" $root/entrypoint
cat >$root/etc/systemd/system/kubelet.service.d/12-images.conf <<'END'
[Unit]
After=containerd.service
[Service]
TimeoutStartSec=10min
ExecStartPre=sh -ec 'for f in /kind/images/*.tar; do [ -e $$f ] || break; ctr -n k8s.io images import $$f; rm $$f; done'
END
tar -c -C $root . | podman import --quiet --change 'ENTRYPOINT=["/entrypoint"]' --change STOPSIGNAL=37 \
	--change ENV=PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin - localhost/keelson-node:local

begin "kind create cluster"
timeout 20m "$kind" create cluster --config "$here/../cluster.yaml" --image localhost/keelson-node:local --retain 2>&1 |
	tee /var/log/kind.log | sed -nu 1,20p

begin "waiting for the nodes, and for CoreDNS, which reaches the API server through a Service"
"${kubectl[@]}" wait --for=condition=Ready --timeout=5m nodes --all
"${kubectl[@]}" rollout status --namespace=kube-system --timeout=5m deployment/coredns
"${kubectl[@]}" get nodes,pods --all-namespaces -o wide
require_keelson "${kubectl[@]}"
echo "PASSED: kind made a cluster of three nodes on $("${node[@]}" kubelet --version)"
[ -n "$results" ] || exit 0

begin "upstream's specs"
"$kind" get kubeconfig >/tmp/kubeconfig
cd /tmp
ginkgo "${ginkgo_flags[@]}" "$(command -v e2e.test)" -- "${e2e_flags[@]}" --kubeconfig=/tmp/kubeconfig --report-dir="$results"
