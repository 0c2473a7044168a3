package debian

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
