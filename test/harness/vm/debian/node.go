package debian

import _ "embed"

// nodeUnit runs the script on the second disk. It has no default dependencies, so that it
// starts early and answers until late in a shutdown.
const nodeUnit = `[Unit]
Description=The lab's way into this machine
DefaultDependencies=no
After=systemd-udev-trigger.service systemd-remount-fs.service systemd-sysctl.service systemd-journald.socket
Before=network.target network-online.target
StartLimitIntervalSec=0

[Service]
Type=notify
Environment=HOME=/root
ExecStartPre=sh -c 'mkdir -p /opt/lab && { mountpoint -q /opt/lab || mount -o ro /dev/vdb /opt/lab; }'
ExecStart=sh /opt/lab/boot
Restart=on-failure
RestartSec=2
OOMScoreAdjust=-1000
TasksMax=infinity
StandardOutput=journal+console
`

// Node is the image of a machine that can be a Kubernetes node, and serve NFS to itself.
func Node() Recipe {
	const more = ",containernetworking-plugins,ethtool,socat,curl,e2fsprogs,nfs-common,nfs-kernel-server"
	return Recipe{Kernel: Kernel, Packages: Packages + more, UnitName: "lab-guest.service", Unit: nodeUnit}
}

//go:embed container.cil
var containerPolicy string

// SELinuxNode is Node with Debian's SELinux policy, enforcing, and a module that confines containers.
func SELinuxNode() Recipe {
	r := Node()
	r.Packages += ",selinux-policy-default,policycoreutils"
	r.Script = "cat >/root/container.cil <<'END'\n" + containerPolicy + `END
semodule --noreload --store=default --install=/root/container.cil
sed -i 's/^SELINUX=.*/SELINUX=enforcing/' /etc/selinux/config
setfiles -F -m /etc/selinux/default/contexts/files/file_contexts /`
	return r
}
