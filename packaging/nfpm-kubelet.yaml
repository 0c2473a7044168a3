# For a machine with no kubelet. It has no scripts, so it enables and starts nothing.
name: keelson-kubelet
arch: all
version: ${VERSION}
section: admin
maintainer: The Keelson project
license: Apache-2.0
description: |-
  Keelson, under the kubelet's name
  /usr/bin/kubelet and kubelet.service, as kubeadm expects them.
depends: [keelson]
provides: [kubelet]
conflicts: [kubelet]
contents:
  - {src: keelson, dst: /usr/bin/kubelet, type: symlink}
  - {src: systemd/kubelet.service, dst: /usr/lib/systemd/system/kubelet.service, file_info: {mode: 0644}}
