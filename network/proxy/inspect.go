package proxy

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"keelson/internal/writes"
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
		case <-state.cluster.synced:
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
	state.cluster.mu.Lock()
	defer state.cluster.mu.Unlock()
	return state.cluster.model.Names(namespace), nil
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
	listings, err := state.mode.open(service.Settings{}).List(ctx)
	if err != nil {
		err = fmt.Errorf("read the rules of mode %s: %w", state.mode.name, err)
	}
	return state.mode.name, listings, err
}
