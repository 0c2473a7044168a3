// Package ipvs owns the IPVS back end.
//
// Each frontend is a virtual server, and a NodePort is one on each of the node's
// addresses. A small nftables table in front does what IPVS cannot: it refuses,
// masquerades, tells clients apart, and keeps affinity with an exact timeout.
package ipvs

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"os"
	"slices"
	"strings"

	"github.com/vishvananda/netlink"

	"keelson/network/proxy/nftables"
	"keelson/network/proxy/service"
)

// A Dataplane programs frontends with IPVS. It implements service.Dataplane.
type Dataplane struct {
	settings service.Settings
	// state is set by a Replace that succeeds.
	state *state
}

type state struct {
	settings service.Settings
	kernel   kernel
	front    *nftables.Dataplane
	link     netlink.Link
	watch    addressWatch
	nodeIPs  []netip.Addr

	frontends map[service.Address]*service.Frontend
	// users counts the frontends at each address that the link holds.
	users map[netip.Addr]int
	// virtuals are the virtual servers in the kernel, and draining those with a server of weight 0.
	virtuals, draining map[service.Address]bool
	// unchecked are the virtual servers that Check has yet to come to in this round.
	unchecked []service.Address
}

// New prepares the back end, and changes nothing.
func New(settings service.Settings) *Dataplane {
	settings.IPVS.Scheduler = cmp.Or(settings.IPVS.Scheduler, "rr")
	return &Dataplane{settings: settings}
}

// Supported names what the kernel lacks for this back end. It may load the module.
func Supported(ctx context.Context) error {
	if _, err := loadKernel(ctx); err != nil {
		return err
	}
	return nftables.Supported(ctx)
}

// Replace installs exactly these frontends. As kube-proxy does, it deletes all
// other virtual servers that are not within ExcludeCIDRs.
func (d *Dataplane) Replace(ctx context.Context, all []service.Frontend) error {
	d.forget()
	s := &state{
		settings: d.settings, frontends: map[service.Address]*service.Frontend{},
		users: map[netip.Addr]int{}, virtuals: map[service.Address]bool{}, draining: map[service.Address]bool{},
	}
	d.state = s
	return d.settle(s.replace(ctx, all))
}

// settle forgets the state after an error that leaves the kernel unknown.
func (d *Dataplane) settle(err error) error {
	if _, partial := errors.AsType[service.Refused](err); err != nil && !partial {
		d.forget()
	}
	return err
}

func (d *Dataplane) forget() {
	if d.state != nil {
		_ = d.state.watch.socket.Close() // which may be nil
		d.state = nil
	}
}

func (s *state) replace(ctx context.Context, all []service.Frontend) (err error) {
	if s.kernel, err = loadKernel(ctx); err != nil {
		return err
	}
	if err := errors.Join(tune(s.settings.IPVS), s.kernel.setTimeouts(s.settings.IPVS)); err != nil {
		return err
	}
	if s.link, err = ensureLink(); err != nil {
		return err
	}
	if s.watch, err = watchAddresses(); err != nil {
		return err
	}
	var held []netip.Addr
	if s.nodeIPs, held, err = addresses(s.link); err != nil {
		return err
	}
	s.front = nftables.NewForIPVS(s.settings, s.nodeIPs)
	if err := s.front.Replace(ctx, all); err != nil {
		return err
	}
	existing, err := s.kernel.services()
	if err != nil {
		return err
	}
	for _, f := range all {
		s.record(f)
	}
	for _, virtual := range existing {
		if s.owner(virtual) != nil {
			s.virtuals[virtual] = true
			err = s.kernel.putService(setService, virtual, s.settings.IPVS.Scheduler)
		} else if !within(s.settings.IPVS.ExcludeCIDRs, virtual.IP) {
			err = s.kernel.deleteService(virtual)
		}
		if err != nil {
			return err
		}
	}
	for _, ip := range held {
		if s.users[ip] == 0 {
			if err := unbind(s.link, ip); err != nil {
				return err
			}
		}
	}
	return s.install(ctx, all)
}

// tune sets the sysctls. conn_reuse_mode keeps the kernel's default, which has
// been sound since Linux 5.9, the oldest that the nftables table loads on.
func tune(settings service.IPVSSettings) error {
	values := map[string]string{
		"ip_forward":            "1",
		"vs/conntrack":          "1", // or nothing could be masqueraded
		"vs/expire_nodest_conn": "1", // a flow to a deleted server starts afresh
	}
	if settings.StrictARP {
		values["conf/all/arp_ignore"], values["conf/all/arp_announce"] = "1", "2"
	}
	for name, value := range values {
		// In a container it may be read-only, and have been set beforehand.
		path := "/proc/sys/net/ipv4/" + name
		if now, err := os.ReadFile(path); err == nil && strings.TrimSpace(string(now)) == value {
			continue
		}
		if err := os.WriteFile(path, []byte(value), 0); err != nil {
			return err
		}
	}
	return nil
}

var errNotInstalled = errors.New("the IPVS services have not been installed")

// Update applies one change.
func (d *Dataplane) Update(ctx context.Context, changed []service.Frontend, removed []service.Address) error {
	if d.state == nil {
		return errNotInstalled
	}
	return d.settle(d.state.update(ctx, changed, removed))
}

// checkedAtOnce bounds the cost of a Check. IPVS tells of no change, so its servers are looked at in turn.
const checkedAtOnce = 8

// Check looks at the table, the addresses and the next few virtual servers, whose real
// servers it puts back. It also deletes the real servers that have finished draining.
func (d *Dataplane) Check(ctx context.Context) error {
	s := d.state
	if s == nil {
		return errNotInstalled
	}
	if err := errors.Join(s.front.Check(ctx), s.checkAddresses()); err != nil {
		return d.settle(err)
	}
	if len(s.unchecked) == 0 {
		s.unchecked = slices.Collect(maps.Keys(s.virtuals))
	}
	turn := s.unchecked[:min(len(s.unchecked), checkedAtOnce)]
	s.unchecked = s.unchecked[len(turn):]
	turn = slices.DeleteFunc(turn, func(virtual service.Address) bool { return !s.virtuals[virtual] })
	for _, virtual := range turn {
		if there, err := s.kernel.hasService(virtual); !there {
			return d.settle(cmp.Or(err, fmt.Errorf("IPVS service %s was deleted", virtual)))
		}
	}
	for _, virtual := range slices.Concat(turn, slices.Collect(maps.Keys(s.draining))) {
		if err := s.sync(virtual, true); err != nil {
			return d.settle(err)
		}
	}
	return nil
}

func (s *state) checkAddresses() error {
	if !s.watch.changed() {
		return nil
	}
	own, held, err := addresses(s.link)
	if err != nil {
		return err
	} else if !slices.Equal(own, s.nodeIPs) {
		return fmt.Errorf("the node's addresses changed from %v to %v", s.nodeIPs, own)
	}
	for ip := range s.users {
		if !has(held, ip) {
			return fmt.Errorf("%s was removed from %s", ip, linkName)
		}
	}
	return nil
}
