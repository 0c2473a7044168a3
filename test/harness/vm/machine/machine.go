// Package machine owns virtual machines on a lab's network: Debian with systemd and cgroup v2, under QEMU.
//
// QEMU is a daemon of the lab's hub, with a tap device on its bridge, so a machine has no route to the
// outside and ends with its lab. Start gives a bare machine. StartRuntime adds containerd, which is enough
// for kubeadm, and StartKeelson makes it a node of the lab's cluster. Each of them can be repeated.
package machine

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"time"

	"keelson/test/harness/lab"
	"keelson/test/harness/lab/sandbox"
	"keelson/test/harness/vm/debian"
)

// waitTimeout bounds each wait. The processor is emulated, on a host that may be busy.
const waitTimeout = 8 * time.Minute

// Options describe a machine.
type Options struct {
	Number   int      // gives it the name and addresses of that node; the default is the first after the lab's own
	CPUs     int      // the default is 2
	Memory   int      // in MiB; the default is 3072
	Programs []string // of the lab's cache, such as kubeadm, to put on its PATH beside containerd, ctr and runc
	SELinux  bool     // enforce Debian's policy, and let containerd confine containers
}

// A Machine is a virtual machine, on or off. All its state is in the lab's folder.
type Machine struct {
	Name, IP, PodCIDR string

	cluster *lab.Cluster
	options Options
}

// New names a machine, which may exist already. It does nothing to it.
func New(c *lab.Cluster, o Options) *Machine {
	o.Number, o.CPUs, o.Memory = cmp.Or(o.Number, len(c.Nodes)+1), cmp.Or(o.CPUs, 2), cmp.Or(o.Memory, 3072)
	return &Machine{Name: fmt.Sprint("node", o.Number), IP: sandbox.NodeIP(o.Number), PodCIDR: sandbox.PodCIDR(o.Number), cluster: c, options: o}
}

func (m *Machine) path(name string) string { return filepath.Join(m.cluster.Dir, m.Name, name) }
func (m *Machine) daemon() string          { return m.Name + "-qemu" }
func (m *Machine) consoleFile() string     { return m.cluster.Hub.LogFile(m.Name + "-console") }

// On reports whether the machine has power.
func (m *Machine) On() bool {
	_, running := m.cluster.Hub.PID(m.daemon())
	return running
}

// Start switches the machine on unless it is, and waits until systemd has started it up.
// The first start makes its disk, and later ones boot from that.
func (m *Machine) Start(ctx context.Context) error {
	if !m.On() {
		if err := m.powerOn(ctx); err != nil {
			return fmt.Errorf("start %s: %w", m.Name, err)
		}
	}
	return m.await(ctx, "its start-up", func(ctx context.Context) error {
		// A failed unit makes it "degraded", which matters only to a test that needs that unit.
		state, err := m.Shell(ctx, "systemctl is-system-running --wait || true")
		if err == nil && state != "running" && state != "degraded" {
			return fmt.Errorf("systemd says %q", state)
		}
		return err
	})
}

func (m *Machine) powerOn(ctx context.Context) error {
	recipe, security := debian.Node(), "apparmor=0"
	if m.options.SELinux {
		recipe, security = debian.SELinuxNode(), "apparmor=0 security=selinux"
	}
	image, err := debian.Ensure(ctx, m.cluster.Cache.Dir, recipe)
	if err != nil {
		return err
	}
	if err := errors.Join(m.makeDisks(ctx, image), m.addTap(ctx)); err != nil {
		return err
	}
	m.report("booting")
	arguments := []string{
		"root=/dev/vda rw console=ttyS0 loglevel=5 panic=-1 mitigations=off cryptomgr.notests no_timer_check net.ifnames=0 fsck.mode=skip",
		security,
		"systemd.unit=multi-user.target systemd.wants=" + recipe.UnitName + " systemd.mask=getty.target systemd.mask=serial-getty@ttyS0.service",
		"systemd.condition-first-boot=no systemd.default_timeout_start_sec=600 systemd.log_color=0",
		fmt.Sprintf("systemd.hostname=%s systemd.machine_id=%032x", m.Name, m.options.Number),
	}
	return m.cluster.Hub.StartDaemon(ctx, m.daemon(), "qemu-system-x86_64", "-accel", "tcg", "-nodefaults", "-display", "none", "-no-reboot",
		"-smp", strconv.Itoa(m.options.CPUs), "-m", strconv.Itoa(m.options.Memory), "-device", "virtio-rng-pci",
		"-kernel", filepath.Join(image, "vmlinuz"), "-initrd", filepath.Join(image, "initrd.img"), "-append", strings.Join(arguments, " "),
		"-drive", "if=virtio,format=raw,cache=unsafe,file="+m.path("root"),
		"-drive", "if=virtio,format=raw,readonly=on,file="+m.path("programs"),
		"-netdev", "tap,id=lab,script=no,downscript=no,ifname="+m.Name,
		"-device", fmt.Sprintf("virtio-net-pci,netdev=lab,romfile=,mac=52:54:00:00:00:%02x", m.options.Number),
		"-chardev", "file,id=console,append=on,path="+m.consoleFile(), "-serial", "chardev:console",
		"-qmp", "unix:"+m.path("qmp")+",server=on,wait=off")
}

// addTap gives the hub the machine's tap device, which outlives QEMU, and a route to its pods.
func (m *Machine) addTap(ctx context.Context) error {
	const script = `set -e
ip link show "$1" >/dev/null 2>&1 || ip tuntap add dev "$1" mode tap
ip link set "$1" up master br0
ip route replace "$3" via "$2"`
	_, err := m.cluster.Hub.Run(ctx, "sh", "-c", script, "sh", m.Name, m.IP, m.PodCIDR)
	return err
}

// PressPowerButton sends the ACPI event on which logind shuts the machine down. It does not wait for that.
func (m *Machine) PressPowerButton(ctx context.Context) error {
	conn, err := new(net.Dialer).DialContext(ctx, "unix", m.path("qmp"))
	if err != nil {
		return fmt.Errorf("reach the QEMU of %s: %w", m.Name, err)
	}
	defer func() { _ = conn.Close() }()
	if err := conn.SetDeadline(time.Now().Add(waitTimeout)); err != nil {
		return err
	}
	replies := json.NewDecoder(conn)
	for _, command := range []string{"qmp_capabilities", "system_powerdown"} {
		if _, err := fmt.Fprintf(conn, "{\"execute\":%q}\n", command); err != nil {
			return err
		}
		// The greeting and events come between the replies.
		var reply struct{ Return, Error json.RawMessage }
		for reply.Return == nil {
			if err := replies.Decode(&reply); err != nil {
				return fmt.Errorf("%s on %s: %w", command, m.Name, err)
			} else if reply.Error != nil {
				return fmt.Errorf("%s on %s: %s", command, m.Name, reply.Error)
			}
		}
	}
	return nil
}

// WaitOff waits until the machine has switched itself off.
func (m *Machine) WaitOff(ctx context.Context) error {
	return m.await(ctx, "it to switch off", func(context.Context) error {
		if m.On() {
			return errors.New("it is still on")
		}
		return nil
	})
}

// CutPower ends the machine at once. It loses what it had not written to its disk.
func (m *Machine) CutPower(ctx context.Context) error {
	return m.cluster.Hub.StopDaemon(ctx, m.daemon(), syscall.SIGKILL)
}

// await retries check until it passes. It gives up at once if the machine is off.
func (m *Machine) await(ctx context.Context, what string, check func(context.Context) error) error {
	ctx, cancel := context.WithTimeout(ctx, waitTimeout)
	defer cancel()
	var last error
	for reported := time.Now(); ctx.Err() == nil; time.Sleep(time.Second) {
		on := m.On()
		err := check(ctx)
		if err == nil {
			return nil
		} else if !on {
			qemu, _ := os.ReadFile(m.cluster.Hub.LogFile(m.daemon())) // it may never have run
			return fmt.Errorf("wait on %s for %s: the machine is off. QEMU said %q, and the console ends:\n%s", m.Name, what, qemu, m.Console())
		} else if ctx.Err() == nil || last == nil {
			last = err
		}
		if time.Since(reported) > 30*time.Second {
			reported = time.Now()
			m.report(fmt.Sprintf("waiting for %s: %v", what, last))
		}
	}
	return fmt.Errorf("wait on %s for %s: %w\nthe console ends:\n%s", m.Name, what, errors.Join(ctx.Err(), last), m.Console())
}

func (m *Machine) report(text string) {
	_, _ = fmt.Fprintf(m.cluster.Cache.Progress, "Machine %s, %s: %s\n", m.Name, time.Now().Format(time.TimeOnly), text)
}
