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
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"keelson/internal/sysctl"
	"keelson/network/proxy/nftables"
	"keelson/network/proxy/service"
)

// A Dataplane programs frontends with IPVS. It implements service.Dataplane.
type Dataplane struct {
	settings service.Settings

	// The rest is set by a Replace that succeeds.
	client  client
	nft     *nftables.Dataplane
	link    netlink.Link
	nodeIPs []netip.Addr
	// addressEvents spares Check from listing thousands of unchanged addresses.
	addressEvents *nl.NetlinkSocket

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
	d.frontends, d.addressRefs = map[service.Address]*service.Frontend{}, map[netip.Addr]int{}
	d.virtuals, d.draining = map[service.Address]bool{}, map[service.Address]bool{}
	return d.resetOnError(d.replace(ctx, all))
}

// resetOnError discards the state after an error that leaves the kernel's state unknown.
func (d *Dataplane) resetOnError(err error) error {
	if _, partial := errors.AsType[service.Refused](err); err != nil && !partial {
		d.reset()
	}
	return err
}

func (d *Dataplane) reset() {
	if d.addressEvents != nil {
		d.addressEvents.Close()
	}
	*d = Dataplane{settings: d.settings}
}

func (d *Dataplane) replace(ctx context.Context, all []service.Frontend) (err error) {
	if d.client, err = loadModule(ctx); err != nil {
		return err
	}
	if err := errors.Join(setSysctls(d.settings.IPVS), d.client.setTimeouts(d.settings.IPVS)); err != nil {
		return err
	}
	if d.link, err = ensureLink(); err != nil {
		return err
	}
	if d.addressEvents, err = nl.Subscribe(unix.NETLINK_ROUTE, unix.RTNLGRP_IPV4_IFADDR, unix.RTNLGRP_IPV6_IFADDR); err != nil {
		return err
	}
	var bound []netip.Addr
	if d.nodeIPs, bound, err = addresses(d.link); err != nil {
		return err
	}
	d.nft = nftables.NewForIPVS(d.settings, d.nodeIPs)
	if err := d.nft.Replace(ctx, all); err != nil {
		return err
	}
	existing, err := d.client.services()
	if err != nil {
		return err
	}
	for _, f := range all {
		d.record(f)
	}
	for _, virtual := range existing {
		if d.frontendFor(virtual) != nil {
			d.virtuals[virtual] = true
			err = d.client.putService(setService, virtual, d.settings.IPVS.Scheduler)
		} else if !slices.ContainsFunc(d.settings.IPVS.ExcludeCIDRs, func(p netip.Prefix) bool { return p.Contains(virtual.IP) }) {
			err = d.client.deleteService(virtual)
		}
		if err != nil {
			return err
		}
	}
	for _, ip := range bound {
		if d.addressRefs[ip] == 0 {
			if err := unbind(d.link, ip); err != nil {
				return err
			}
		}
	}
	return d.install(ctx, all)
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
	if d.nft == nil {
		return errNotInstalled
	}
	return d.resetOnError(d.update(ctx, changed, removed))
}

// checkBatchSize bounds the cost of a Check. IPVS sends no change events, so Check polls a few virtual servers each time.
const checkBatchSize = 8

// Check verifies the nftables table, the addresses and the next few virtual servers, whose real
// servers it repairs. It also deletes the real servers that have finished draining.
func (d *Dataplane) Check(ctx context.Context) error {
	if d.nft == nil {
		return errNotInstalled
	}
	if err := errors.Join(d.nft.Check(ctx), d.checkAddresses()); err != nil {
		return d.resetOnError(err)
	}
	if len(d.unchecked) == 0 {
		d.unchecked = slices.Collect(maps.Keys(d.virtuals))
	}
	batch := d.unchecked[:min(len(d.unchecked), checkBatchSize)]
	d.unchecked = d.unchecked[len(batch):]
	batch = slices.DeleteFunc(batch, func(virtual service.Address) bool { return !d.virtuals[virtual] })
	for _, virtual := range batch {
		if err := d.client.checkService(virtual); err != nil {
			return d.resetOnError(err)
		}
	}
	for _, virtual := range slices.Concat(batch, slices.Collect(maps.Keys(d.draining))) {
		if err := d.sync(virtual, true); err != nil {
			return d.resetOnError(err)
		}
	}
	return nil
}

func (d *Dataplane) checkAddresses() error {
	if !drain(d.addressEvents) {
		return nil
	}
	local, bound, err := addresses(d.link)
	if err != nil {
		return err
	} else if !slices.Equal(local, d.nodeIPs) {
		return fmt.Errorf("the node's addresses changed from %v to %v", d.nodeIPs, local)
	}
	for ip := range d.addressRefs {
		if !containsIP(bound, ip) {
			return fmt.Errorf("%s was removed from %s", ip, linkName)
		}
	}
	return nil
}
