#!/bin/sh
# Usage: convert.sh ROOT
# Puts bin/keelson in place of the kubelet, with the proxy half on, in the files of a kind node.
set -eu
root=${1:?the folder of the node}
checkout=$(dirname "$0")/../..
install -m 755 "$checkout/bin/keelson" "$root/usr/bin/keelson"
ln -sf keelson "$root/usr/bin/kubelet"
install -D -m 644 "$checkout/test/kind/proxy.yaml" "$root/etc/keelson/proxy.yaml"
sed -i 's|^KUBELET_EXTRA_ARGS=|&--proxy-config=/etc/keelson/proxy.yaml |' "$root/etc/default/kubelet"
grep -q proxy-config "$root/etc/default/kubelet"
# kind applies this file just after kubeadm init.
{ printf '\n---\n' && cat "$checkout/deploy/node-rbac.yaml"; } >>"$root/kind/manifests/default-cni.yaml"
