package proxy

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"keelson/internal/ipfamily"
	"keelson/internal/nfnl"
	"keelson/internal/writes"
	"keelson/internal/xtables"
	"keelson/network/proxy/health"
	"keelson/network/proxy/service"
)

// runState is the part of a running proxy that `keelson why` reads.
type runState struct {
	mode     mode
	cluster  *clusterState
	failures *writes.Failures
}

// syncedState returns the runState, or an error for the user if the Services are not yet known.
func (p *Proxy) syncedState() (*runState, error) {
	if p.yielder.yielding.Load() {
		return nil, errors.New(`kube-proxy serves this node's Services, and the proxy half stands by; "keelson install" moves kube-proxy off`)
	}
	if state := p.state.Load(); state != nil {
		select {
		case <-state.cluster.synced.Done():
			return state, nil
		default:
		}
	}
	return nil, errors.New("the proxy half has not yet listed the cluster's Services; its log says what it waits for")
}

// ServiceNames returns the names of the Services in a namespace that have a cluster IP.
func (p *Proxy) ServiceNames(namespace string) ([]string, error) {
	state, err := p.syncedState()
	if err != nil {
		return nil, err
	}
	return queryModel(state.cluster, func(m *service.Model) []string { return m.Names(namespace) }), nil
}

// Service returns what the API last said of a Service, or false if the proxy does not serve it.
func (p *Proxy) Service(namespace, name string) (service.Snapshot, bool, error) {
	state, err := p.syncedState()
	if err != nil {
		return service.Snapshot{}, false, err
	}
	state.cluster.mu.Lock()
	defer state.cluster.mu.Unlock()
	snapshot, served := state.cluster.model.Snapshot(namespace, name)
	return snapshot, served, nil
}

// FailingWrites returns the failing writes that affect a Service.
func (p *Proxy) FailingWrites(namespace, name string) []writes.Failure {
	state := p.state.Load()
	if state == nil {
		return nil
	}
	return slices.DeleteFunc(state.failures.List(), func(f writes.Failure) bool {
		ownPort := f.Kind == health.WriteKind && strings.HasPrefix(f.Object, namespace+"/"+name+" ")
		// Each back end names its own kinds of write, and those for Service rules all contain "Service".
		return !ownPort && (f.Target != writes.Kernel || !strings.Contains(f.Kind, "Service"))
	})
}

// Kernel returns the mode, and every frontend that the kernel has in it.
func (p *Proxy) Kernel(ctx context.Context) (mode string, _ []service.Listing, _ error) {
	state, err := p.syncedState()
	if err != nil {
		return "", nil, err
	}
	listings, err := state.mode.list(ctx)
	if err != nil {
		err = fmt.Errorf("read the rules of mode %s: %w", state.mode.name, err)
	}
	return state.mode.name, listings, err
}

// ForwardingDrops describes the sysctls and firewall rules that may drop packets that the node forwards for pods. They
// are only hints for `keelson why`: whether a rule drops a packet depends on the rules around it, and rules that cannot
// be read are left out.
func (p *Proxy) ForwardingDrops(ctx context.Context, family ipfamily.Family) (found []string) {
	sysctl, table := "net/ipv4/ip_forward", family.AF()
	if family == ipfamily.IPv6 {
		sysctl = "net/ipv6/conf/all/forwarding"
	}
	if text, err := os.ReadFile("/proc/sys/" + sysctl); err == nil && strings.TrimSpace(string(text)) == "0" {
		found = append(found, "the sysctl "+strings.ReplaceAll(sysctl, "/", ".")+" is 0")
	}
	var commands []string
	if tool, err := xtables.Open(ctx, family); err == nil {
		commands, _ = tool.ListChain(ctx, "filter", "FORWARD")
	}
	for _, command := range commands {
		if strings.HasSuffix(command, " DROP") || strings.Contains(command, " -j REJECT") {
			found = append(found, "`"+command+"`")
		}
	}
	chains, _ := nfnl.DroppingChains(ctx, unix.NF_INET_FORWARD)
	for _, c := range chains {
		named := c.Table == nfnl.Table{Family: table, Name: "filter"} && c.Name == "FORWARD" &&
			slices.ContainsFunc(commands, func(command string) bool { return strings.HasSuffix(command, "-P FORWARD DROP") })
		if !named && (c.Table.Family == table || c.Table.Family == unix.NFPROTO_INET) {
			found = append(found, fmt.Sprintf("chain %s of nftables table %s has the policy drop", c.Name, c.Table.Name))
		}
	}
	return found
}
