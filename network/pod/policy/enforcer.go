// Package policy enforces NetworkPolicies for this node's pods. It watches what the policies need, has package compiler
// decide and package table write, and holds each new pod back until its rules are in the kernel.
//
// Unknown is not absent: until all that the rules depend on has been read, the kernel keeps the rules that it has.
// Stopping leaves them in place too.
package policy

import (
	"context"
	"errors"
	"log/slog"
	"net/netip"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"keelson/internal/keymutex"
	"keelson/internal/kube"
	"keelson/internal/nfnl"
	"keelson/internal/wake"
	"keelson/internal/writes"
	"keelson/network/pod/policy/compiler"
	"keelson/network/pod/policy/table"
)

const (
	retryPeriod = time.Second
	// checkPeriod is the time between two syncs while there is a table or a watch to end. The kernel announces changes
	// to the table, but not to the sysctls.
	checkPeriod = 10 * time.Second
)

// A kernel is where the rules go. *table.Table documents the methods.
type kernel interface {
	Intact() bool
	Replace(context.Context, compiler.Change) (released []netip.Addr, err error)
	Update(context.Context, compiler.Change) error
	CloseAddresses(context.Context, []netip.Addr) error
	Remove(context.Context) error
	Close()
}

// An Enforcer keeps the kernel's rules in step with the cluster's policies.
type Enforcer struct {
	node    string
	api     api
	changed wake.Signal
	flows   *flowCleaner
	// opening has a lock for each sandbox, since two of a pod's containers can start at once.
	opening keymutex.KeyMutex

	// These belong to Run. mayHaveTable is false once the kernel is known to have none.
	kernel       kernel
	filterBridge func() error
	mayHaveTable bool

	mu                               sync.Mutex
	compiler                         *compiler.Compiler
	policies, remotePods, namespaces *watch
	pods                             map[types.UID]*localPod
	// podsKnown is true once SetPod has been given all pods that were running at the start.
	podsKnown bool
	// toClose holds the addresses that have changed hands since the last sync.
	toClose []netip.Addr
	// version counts the changes. A sync has ended for those up to tried, and the kernel has those up to applied.
	version, tried, applied uint64
	// obstacle is why the last sync did not apply the changes, or nil.
	obstacle error
	// synced is closed, and replaced, at the end of each sync.
	synced chan struct{}
}

// New returns the enforcer of the named node. It makes no request, and changes nothing.
func New(node string, client *kube.Client) *Enforcer {
	kernel := &table.Table{}
	e := newEnforcer(node, newAPI(client), kernel, table.FilterBridge, newFlowCleaner(nfnl.DeleteFlows))
	kernel.OnTransaction = e.changed.Send
	return e
}

func newEnforcer(node string, api api, kernel kernel, filterBridge func() error, flows *flowCleaner) *Enforcer {
	e := &Enforcer{
		node: node, api: api, changed: wake.New(), flows: flows, kernel: kernel, filterBridge: filterBridge, mayHaveTable: true,
		compiler: compiler.New(), pods: map[types.UID]*localPod{}, version: 1, synced: make(chan struct{}),
	}
	e.policies, e.remotePods, e.namespaces = e.policyWatch(), e.podWatch(), e.namespaceWatch()
	return e
}

// Remove deletes the table, and so lets all traffic pass.
func Remove(ctx context.Context) error { return new(table.Table).Remove(ctx) }

// change edits the state under the lock. If the edit returns true, it asks for a sync. It returns the version that has the edit.
func (e *Enforcer) change(edit func() (changed bool)) uint64 {
	e.mu.Lock()
	defer e.mu.Unlock()
	if edit() {
		e.version++
		e.changed.Send()
	}
	return e.version
}

// Run works until ctx ends. Failures are reported and retried.
func (e *Enforcer) Run(ctx context.Context) error {
	defer e.kernel.Close()
	var group sync.WaitGroup
	defer group.Wait()
	group.Go(func() { e.flows.run(ctx) })
	for _, w := range []*watch{e.policies, e.remotePods, e.namespaces} {
		defer w.stop()
	}
	e.mu.Lock()
	e.policies.start(ctx) // pods read its store
	e.mu.Unlock()
	for {
		e.adjustWatches(ctx)
		var due <-chan time.Time
		if err := e.sync(ctx); err != nil {
			due = time.After(retryPeriod)
		} else if e.mayHaveTable || e.remotePods.running() || e.namespaces.running() {
			due = time.After(checkPeriod)
		}
		select {
		case <-ctx.Done():
			return nil
		case <-e.changed:
		case <-due:
		}
	}
}

// sync makes one attempt to bring the kernel up to date. It returns the kernel's error.
func (e *Enforcer) sync(ctx context.Context) (err error) {
	intact := e.kernel.Intact()
	e.mu.Lock()
	version, toClose, unknown, hasPolicies := e.version, e.toClose, e.unknown(), e.compiler.HasPolicies()
	e.toClose = nil
	var change compiler.Change
	if unknown == nil && hasPolicies {
		if !intact {
			e.compiler.Reset()
		}
		change = e.compiler.Changes()
	} else if !intact || unknown == nil {
		e.compiler.DiscardChanges()
	}
	e.mu.Unlock()

	switch {
	case unknown != nil && len(toClose) > 0:
		err = e.kernel.CloseAddresses(ctx, toClose)
	case unknown != nil:
	case hasPolicies:
		err = e.write(ctx, change, intact)
	case e.mayHaveTable:
		err = e.kernel.Remove(ctx)
		e.mayHaveTable = err != nil
	}
	if ctx.Err() == nil {
		writes.Report(ctx, writes.Write{Target: writes.Kernel, Kind: "network policy"}, err)
	}

	e.mu.Lock()
	defer e.mu.Unlock()
	if e.tried, e.obstacle = version, errors.Join(unknown, err); e.obstacle == nil {
		e.applied = version
	} else if unknown != nil && err != nil {
		e.toClose = append(e.toClose, toClose...)
	}
	close(e.synced)
	e.synced = make(chan struct{})
	return err
}

func (e *Enforcer) write(ctx context.Context, change compiler.Change, intact bool) (err error) {
	e.mayHaveTable = true
	released := change.Released
	if intact {
		err = e.kernel.Update(ctx, change)
	} else if released, err = e.kernel.Replace(ctx, change); err == nil {
		slog.Info("Wrote the table of network policies", "table", table.Name, "chains", len(change.AddChains), "sets", len(change.AddSets))
	}
	if err != nil {
		return err
	}
	e.flows.deleteSoon(released)
	return e.filterBridge()
}

// unknown returns what the rules depend on and has not been read, or nil. e.mu must be held.
func (e *Enforcer) unknown() error {
	needs := e.compiler.Needs()
	switch {
	case !e.policies.whole():
		return e.policies.problem()
	case !e.compiler.HasPolicies():
		return nil
	case !e.podsKnown:
		return errors.New("this node's pods have not all been read yet")
	case needs.Pods && !e.remotePods.whole():
		return e.remotePods.problem()
	case needs.Namespaces && !e.namespaces.whole():
		return e.namespaces.problem()
	}
	return nil
}

// Problem returns why the kernel's rules may be out of date, or nil.
func (e *Enforcer) Problem() error {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.obstacle != nil {
		return e.obstacle
	}
	for _, w := range []*watch{e.policies, e.remotePods, e.namespaces} {
		if w.err != nil {
			return w.problem()
		}
	}
	return nil
}
