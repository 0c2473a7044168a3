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

// working is what a proxy has once it runs.
type working struct {
	mode     mode
	cluster  *cluster
	failures *writes.Failures
}

func (p *Proxy) listed() (*working, error) {
	if p.yielder.yielding.Load() {
		return nil, errors.New(`kube-proxy serves this node's Services, and the proxy half stands by; "keelson install" moves kube-proxy off`)
	}
	if w := p.working.Load(); w != nil {
		select {
		case <-w.cluster.synced:
			return w, nil
		default:
		}
	}
	return nil, errors.New("the proxy half has not yet listed the cluster's Services; its log says what it waits for")
}

// ServiceNames returns those of a namespace's Services that have a cluster IP.
func (p *Proxy) ServiceNames(namespace string) ([]string, error) {
	w, err := p.listed()
	if err != nil {
		return nil, err
	}
	w.cluster.mu.Lock()
	defer w.cluster.mu.Unlock()
	return w.cluster.model.Names(namespace), nil
}

// Service returns what the API last said of a Service, or false if the proxy does not serve it.
func (p *Proxy) Service(namespace, name string) (service.Picture, bool, error) {
	w, err := p.listed()
	if err != nil {
		return service.Picture{}, false, err
	}
	w.cluster.mu.Lock()
	defer w.cluster.mu.Unlock()
	picture, served := w.cluster.model.Picture(namespace, name)
	return picture, served, nil
}

// FailingWrites returns those that keep failing and bear on a Service.
func (p *Proxy) FailingWrites(namespace, name string) []writes.Failure {
	w := p.working.Load()
	if w == nil {
		return nil
	}
	return slices.DeleteFunc(w.failures.List(), func(f writes.Failure) bool {
		ownPort := f.Kind == health.WriteKind && strings.HasPrefix(f.Object, namespace+"/"+name+" ")
		// The back ends have kinds of their own, and all such name Services.
		return !ownPort && (f.Target != writes.Kernel || !strings.Contains(f.Kind, "Service"))
	})
}

// Kernel returns the mode, and every frontend that the kernel has in it.
func (p *Proxy) Kernel(ctx context.Context) (mode string, _ []service.Listing, _ error) {
	w, err := p.listed()
	if err != nil {
		return "", nil, err
	}
	listings, err := w.mode.open(service.Settings{}).List(ctx)
	if err != nil {
		err = fmt.Errorf("read the rules of mode %s: %w", w.mode.name, err)
	}
	return w.mode.name, listings, err
}
