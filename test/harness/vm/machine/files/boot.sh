# Runs at each boot, from the disk of programs. The lines before it set name, ip, gateway and port.
set -eu
modprobe -a virtio_net button evdev overlay br_netfilter
until [ -e /sys/class/net/eth0 ]; do sleep 1; done
ip -batch - <<END
link set lo up
link set eth0 up
addr replace $ip/24 dev eth0
route replace default via $gateway
END
echo 1 >/proc/sys/net/ipv4/ip_forward
echo "$name" >/proc/sys/kernel/hostname
rm -f /etc/resolv.conf
echo "$name" >/etc/hostname
echo "nameserver 127.0.0.1" >/etc/resolv.conf
printf '127.0.0.1 localhost\n::1 localhost\n%s %s\n' "$ip" "$name" >/etc/hosts
ln -sf /opt/lab/bin/* /usr/local/bin/
# Libraries go where their programs look for them: in the host's cache.
for library in $(cd /opt/lab/libraries && find . -type f); do
	mkdir -p "/${library%/*}"
	ln -sf "/opt/lab/libraries/$library" "/$library"
done
exec /opt/lab/guest "$ip:$port"
