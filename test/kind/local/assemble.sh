#!/bin/bash
# Assembles, in the lab's cache, a kind node's files and a podman, with no container engine and no registry.
# The node is Debian's packages, kind's base-image files and the lab's programs. Needs root, and "make setup".
set -euo pipefail
# shellcheck source=test/kind/tools.sh
. "$(dirname "$0")/../tools.sh"
out=$assembled
root=$out/root
[ ! -e "$out/complete" ] || exit 0

program() {
	local path
	for path in "$cache/kubernetes-$version"/{,conda/}bin/"$1" "$cache"/{bin,{containerd,etcd,runc,coredns}-*/{,conda/}bin}/"$1"; do
		if [ -x "$path" ]; then echo "$path" && return; fi
	done
	echo "$1 is not in $cache: run make setup" >&2
	return 1
}

if [ ! -d "$out/podman" ]; then
	# It is unpacked and not installed, since its CNI configuration would show in every lab node's /etc.
	rm -rf "$out/debs" && mkdir -p "$out/debs" && cd "$out/debs"
	# netavark and aardvark-dns let one node find another by its name.
	packages=(podman netavark aardvark-dns)
	{ printf '%s\n' "${packages[@]}"; apt-get install -s --no-install-recommends "${packages[@]}" | awk '/^Inst/ { print $2 }'; } | sort -u | xargs apt-get download -qq
	for deb in *.deb; do dpkg-deb -x "$deb" files; done
	mv files "$out/podman" && cd / && rm -r "$out/debs"
fi

if [ ! -d "$root" ]; then
	command -v mmdebstrap >/dev/null || apt-get install -y -qq --no-install-recommends mmdebstrap
	rm -rf "$root.partial"
	# shellcheck disable=SC2016
	apt-get indextargets --no-release-info --format 'deb $(REPO_URI) $(RELEASE) $(COMPONENT)' \
		'Created-By: Packages' 'Component: main' "Architecture: $(dpkg --print-architecture)" |
		unshare --mount mmdebstrap --mode=root --variant=essential --dpkgopt=force-unsafe-io \
			--dpkgopt='path-exclude=/usr/share/doc/*' --dpkgopt='path-exclude=/usr/share/locale/*' \
			--include=systemd,conntrack,iptables,nftables,iproute2,mount,kmod,libseccomp2,jq,procps \
			"$(. /etc/os-release && echo "$VERSION_CODENAME")" "$root.partial" -
	mv "$root.partial" "$root"
fi

base=$(cd / && go mod download -json "sigs.k8s.io/kind@v$kind_version" | sed -n 's/.*"Dir": "\(.*\)",/\1/p')/images/base/files
cp -r --no-preserve=mode "$base"/{etc,kind,usr} "$root"
mkdir -p "$root"/{opt/cni/bin,etc/kubernetes/manifests,kind/manifests,kind/images}
chmod +x "$root"/kind/bin/* "$root"/usr/local/bin/*
for name in containerd containerd-shim-runc-v2 ctr runc kubeadm kubectl; do
	path=$(program $name) && cp "$path" "$root/usr/local/bin/" || exit
done
# conda-forge's runc needs its own, later libseccomp.
cp "$(ldd "$(program runc)" | awk '/libseccomp/ { print $3 }')" "$root/usr/local/lib/"
chroot "$root" ldconfig
chroot "$root" /usr/local/bin/runc --version >/dev/null
cp /usr/lib/cni/{bridge,host-local,loopback,portmap} "$root/opt/cni/bin/"
echo "v$version" >"$root/kind/version"
: >"$root/kind/manifests/default-cni.yaml"
ln -sf /lib/systemd/systemd "$root/usr/sbin/init"
rm -f "$root"/{etc,lib}/systemd/system/multi-user.target.wants/* "$root"/lib/systemd/system/{basic,local-fs}.target.wants/*
systemctl() { chroot "$root" systemctl --quiet "$@"; }
systemctl enable kubelet containerd
systemctl mask getty.target systemd-{binfmt,modules-load,pstore,random-seed,sysctl,tmpfiles-setup}.service
printf '[Journal]\nReadKMsg=no\n' >"$root/etc/systemd/journald.conf"
"$(program ctr)" oci spec | chroot "$root" jq 'del(.process.rlimits)' >"$root/etc/containerd/cri-base.json"

# stand_in NAME PROGRAM ENTRYPOINT writes an image in the form of "docker save".
stand_in() {
	local dir=$out/image path
	path=$(program "$2")
	rm -rf "$dir" && mkdir -p "$dir/layer/bin"
	cp "$path" "$dir/layer/bin/"
	# A position-independent program needs the loader even if ldd calls it static.
	for library in $(ldd "$path" /bin/true 2>/dev/null | grep -o '/[^ ]* (' | tr -d '(' || true); do
		install -D "$library" "$dir/layer$(realpath -s "$library")"
	done
	cp /bin/busybox "$dir/layer/bin/sh"
	cp "$checkout/test/suites/kubeadm/files/Corefile" "$dir/layer/"
	tar -cf "$dir/layer.tar" -C "$dir/layer" .
	printf '{"os":"linux","architecture":"%s","config":{"Env":["PATH=/bin"],"Entrypoint":%s},"rootfs":{"type":"layers","diff_ids":["sha256:%s"]}}' \
		"$(dpkg --print-architecture)" "$3" "$(sha256sum <"$dir/layer.tar" | cut -d' ' -f1)" >"$dir/config.json"
	printf '[{"Config":"config.json","RepoTags":["%s"],"Layers":["layer.tar"]}]' "$1" >"$dir/manifest.json"
	tar -cf "$root/kind/images/$2.tar" -C "$dir" manifest.json config.json layer.tar
	rm -r "$dir"
}
images=$("$(program kubeadm)" config images list --kubernetes-version "v$version")
for image in $images; do
	name=${image##*/} && name=${name%:*}
	case $name in
	kube-proxy) ;;
	pause) stand_in "$(sed -n 's/.*sandbox_image = "\(.*\)"/\1/p' "$base/etc/containerd/config.toml")" pause '["pause"]' ;;
	coredns) stand_in "$image" coredns '["sh","-c","exec coredns -conf /Corefile"]' ;;
	*) stand_in "$image" "$name" "[\"$name\"]" ;;
	esac
done
touch "$out/complete"
echo "The node's files are in $root"
