// Package ipvs programs Services with IPVS. Its counterpart is kube-proxy's IPVS proxier.
//
// Each frontend is a virtual server, and a NodePort is one on each of the node's addresses.
// Packets first pass a small nftables table that does what IPVS cannot: it rejects,
// masquerades, matches on the client's address, and keeps affinity with an exact timeout.
package ipvs

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"

	"keelson/internal/sysctl"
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
	client   client
	nft      *nftables.Dataplane
	link     netlink.Link
	watch    addressWatch
	nodeIPs  []netip.Addr

	frontends map[service.Address]*service.Frontend
	// addressRefs counts the frontends at each address that is bound to the link.
	addressRefs map[netip.Addr]int
	// virtuals are the virtual servers in the kernel. draining are those that have a real server of weight 0.
	virtuals, draining map[service.Address]bool
	// unchecked are the virtual servers that Check has not yet visited in this round.
	unchecked []service.Address
}

// New prepares the back end, and changes nothing.
func New(settings service.Settings) *Dataplane {
	settings.IPVS.Scheduler = cmp.Or(settings.IPVS.Scheduler, "rr")
	return &Dataplane{settings: settings}
}

// Supported returns what the kernel lacks for this back end. It may load the ip_vs module.
func Supported(ctx context.Context) error {
	if _, err := loadModule(ctx); err != nil {
		return err
	}
	return nftables.Supported(ctx)
}

// Replace installs exactly these frontends. As kube-proxy does, it deletes all
// other virtual servers that are not within ExcludeCIDRs.
func (d *Dataplane) Replace(ctx context.Context, all []service.Frontend) error {
	d.reset()
	d.state = &state{
		settings: d.settings, frontends: map[service.Address]*service.Frontend{},
		addressRefs: map[netip.Addr]int{}, virtuals: map[service.Address]bool{}, draining: map[service.Address]bool{},
	}
	return d.resetOnError(d.state.replace(ctx, all))
}

// resetOnError discards the state after an error that leaves the kernel's state unknown.
func (d *Dataplane) resetOnError(err error) error {
	if _, partial := errors.AsType[service.Refused](err); err != nil && !partial {
		d.reset()
	}
	return err
}

func (d *Dataplane) reset() {
	if d.state != nil {
		_ = d.state.watch.socket.Close() // a nil file only returns an error
		d.state = nil
	}
}

func (s *state) replace(ctx context.Context, all []service.Frontend) (err error) {
	if s.client, err = loadModule(ctx); err != nil {
		return err
	}
	if err := errors.Join(setSysctls(s.settings.IPVS), s.client.setTimeouts(s.settings.IPVS)); err != nil {
		return err
	}
	if s.link, err = ensureLink(); err != nil {
		return err
	}
	if s.watch, err = watchAddresses(); err != nil {
		return err
	}
	var bound []netip.Addr
	if s.nodeIPs, bound, err = addresses(s.link); err != nil {
		return err
	}
	s.nft = nftables.NewForIPVS(s.settings, s.nodeIPs)
	if err := s.nft.Replace(ctx, all); err != nil {
		return err
	}
	existing, err := s.client.services()
	if err != nil {
		return err
	}
	for _, f := range all {
		s.record(f)
	}
	for _, virtual := range existing {
		if s.frontendFor(virtual) != nil {
			s.virtuals[virtual] = true
			err = s.client.putService(setService, virtual, s.settings.IPVS.Scheduler)
		} else if !slices.ContainsFunc(s.settings.IPVS.ExcludeCIDRs, func(p netip.Prefix) bool { return p.Contains(virtual.IP) }) {
			err = s.client.deleteService(virtual)
		}
		if err != nil {
			return err
		}
	}
	for _, ip := range bound {
		if s.addressRefs[ip] == 0 {
			if err := unbind(s.link, ip); err != nil {
				return err
			}
		}
	}
	return s.install(ctx, all)
}

// setSysctls leaves conn_reuse_mode at the kernel's default, which has worked correctly
// since Linux 5.9. The nftables table needs that version anyway.
func setSysctls(settings service.IPVSSettings) error {
	values := map[string]string{
		"ip_forward":            "1",
		"vs/conntrack":          "1", // masquerading needs it
		"vs/expire_nodest_conn": "1", // a flow to a deleted real server is scheduled again
	}
	if settings.StrictARP {
		values["conf/all/arp_ignore"], values["conf/all/arp_announce"] = "1", "2"
	}
	for name, value := range values {
		if err := sysctl.Ensure("net/ipv4/"+name, value); err != nil {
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
	return d.resetOnError(d.state.update(ctx, changed, removed))
}

// checkBatchSize bounds the cost of a Check. IPVS sends no change events, so Check polls a few virtual servers each time.
const checkBatchSize = 8

// Check verifies the nftables table, the addresses and the next few virtual servers, whose real
// servers it repairs. It also deletes the real servers that have finished draining.
func (d *Dataplane) Check(ctx context.Context) error {
	s := d.state
	if s == nil {
		return errNotInstalled
	}
	if err := errors.Join(s.nft.Check(ctx), s.checkAddresses()); err != nil {
		return d.resetOnError(err)
	}
	if len(s.unchecked) == 0 {
		s.unchecked = slices.Collect(maps.Keys(s.virtuals))
	}
	batch := s.unchecked[:min(len(s.unchecked), checkBatchSize)]
	s.unchecked = s.unchecked[len(batch):]
	batch = slices.DeleteFunc(batch, func(virtual service.Address) bool { return !s.virtuals[virtual] })
	for _, virtual := range batch {
		if err := s.client.checkService(virtual); err != nil {
			return d.resetOnError(err)
		}
	}
	for _, virtual := range slices.Concat(batch, slices.Collect(maps.Keys(s.draining))) {
		if err := s.sync(virtual, true); err != nil {
			return d.resetOnError(err)
		}
	}
	return nil
}

func (s *state) checkAddresses() error {
	if !s.watch.changed() {
		return nil
	}
	local, bound, err := addresses(s.link)
	if err != nil {
		return err
	} else if !slices.Equal(local, s.nodeIPs) {
		return fmt.Errorf("the node's addresses changed from %v to %v", s.nodeIPs, local)
	}
	for ip := range s.addressRefs {
		if !containsIP(bound, ip) {
			return fmt.Errorf("%s was removed from %s", ip, linkName)
		}
	}
	return nil
}
