package lab

import "context"

const ownUsr = `
own() { grep -q ' /usr overlay .*upperdir=/mnt/usr/upper' /proc/mounts; }
if ! own; then
	mkdir -p /mnt/usr/upper /mnt/usr/work
	mount -t overlay overlay -o lowerdir=/usr,upperdir=/mnt/usr/upper,workdir=/mnt/usr/work /usr
fi
own`

// OwnUsr keeps what the node writes under /usr from the host, until the node is powered off.
func (n *Node) OwnUsr(ctx context.Context) error {
	_, err := n.Run(ctx, "sh", "-ec", ownUsr)
	return err
}
