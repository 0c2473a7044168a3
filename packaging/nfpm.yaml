# Installs beside a kubelet package. It has no scripts, so it enables and starts nothing.
name: keelson
arch: ${ARCH}
version: ${VERSION}
section: admin
maintainer: The Keelson project
license: Apache-2.0
description: |-
  Kubernetes node agent
  One daemon that does the work of both the kubelet and kube-proxy.
recommends: [iptables]
suggests: [nftables]
contents:
  - {src: "${BINARY}", dst: /usr/bin/keelson, expand: true, file_info: {mode: 0755}}
  - {src: keelson, dst: /usr/bin/kubectl-keelson, type: symlink}
  - {src: keelson, dst: /usr/bin/kubectl_complete-keelson, type: symlink}
  - {src: systemd/keelson.service, dst: /usr/lib/systemd/system/keelson.service, file_info: {mode: 0644}}
  - {src: packaging/completions/bash, dst: /usr/share/bash-completion/completions/keelson, file_info: {mode: 0644}}
  - {src: packaging/completions/fish, dst: /usr/share/fish/vendor_completions.d/keelson.fish, file_info: {mode: 0644}}
  - {src: packaging/completions/zsh, dst: /usr/share/zsh/vendor-completions/_keelson, packager: deb, file_info: {mode: 0644}}
  - {src: packaging/completions/zsh, dst: /usr/share/zsh/site-functions/_keelson, packager: rpm, file_info: {mode: 0644}}
  - {dst: /usr/share/keelson, type: dir}
  - {src: deploy/*.yaml, dst: /usr/share/keelson/, file_info: {mode: 0644}}
  - {dst: /usr/share/doc/keelson, type: dir}
  - {src: docs/*.md, dst: /usr/share/doc/keelson/, file_info: {mode: 0644}}
  - {src: LICENSE, dst: /usr/share/doc/keelson/copyright, file_info: {mode: 0644}}
