package policy

import (
	"context"
	"errors"
	"net/netip"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"keelson/internal/podspec"
	"keelson/internal/steps"
	"keelson/network/pod/policy/compiler"
)

// staticPatience is how long a static pod waits for policies that are not known. It outlasts the wait for the API
// server at an offline restart.
const staticPatience = 15 * time.Second

// A Sandbox is the one that holds a pod's addresses.
type Sandbox struct {
	ID        string
	Addresses []string
	// Used is true once a container has been started in it.
	Used bool
	// Orphan is true if no source has the pod, so that its labels are not known.
	Orphan bool
}

// A localPod is a pod of this node that has a network of its own.
type localPod struct {
	name   string
	static bool
	seen   time.Time
	// confirmed is true once the policies have been up to date at some time since the pod was seen.
	confirmed bool
	// Pod has the addresses of sandbox, which is empty if there is none.
	*compiler.Pod
	sandbox string
	// open is true while the addresses are in the rules. closedSandbox is never opened again.
	open          bool
	closedSandbox string
}

// SetPod takes the state of one of this node's pods that is not on the host's network. It does not block. A pod
// that is nil has gone, and a sandbox that is zero is not there.
func (e *Enforcer) SetPod(uid types.UID, pod *v1.Pod, sandbox Sandbox) {
	e.change(func() bool {
		p := e.pods[uid]
		if pod == nil {
			if p == nil {
				return false
			}
			e.setOpen(p, false)
			delete(e.pods, uid)
			return e.compiler.SetLocalPod(p.Namespace, string(uid), nil)
		}
		if p == nil {
			p = &localPod{name: pod.Name, static: podspec.IsStatic(pod), seen: time.Now(), confirmed: e.policiesCurrent()}
			e.pods[uid] = p
		}
		if p.sandbox != sandbox.ID {
			e.setOpen(p, false)
		}
		p.Pod, p.sandbox = compiler.NewPod(pod, sandbox.Addresses), sandbox.ID
		p.Unknown = sandbox.Orphan
		if sandbox.Used && sandbox.ID != p.closedSandbox {
			e.setOpen(p, true)
		}
		return e.compile(uid, p)
	})
}

// PodsKnown says that SetPod has been given every pod that was running at the start.
func (e *Enforcer) PodsKnown() {
	e.change(func() bool {
		e.podsKnown = true
		return true
	})
}

func (e *Enforcer) setOpen(p *localPod, open bool) {
	if p.open && !open {
		e.toClose = append(e.toClose, p.Addresses...)
	}
	p.open = open
}

// compile passes a pod on, with addresses only while it is open. It reports whether that changed anything.
func (e *Enforcer) compile(uid types.UID, p *localPod) bool {
	pod := *p.Pod
	if !p.open {
		pod.Addresses = nil
	}
	return e.compiler.SetLocalPod(pod.Namespace, string(uid), &pod)
}

// policiesCurrent reports whether a policy that exists would have been heard of, or the node goes by its offline copy.
func (e *Enforcer) policiesCurrent() bool {
	w := e.policies
	return w.synced && (w.live || w.store != nil && w.store.Offline())
}

func (e *Enforcer) confirmPods() {
	if e.policiesCurrent() {
		for _, p := range e.pods {
			p.confirmed = true
		}
	}
}

// AwaitRules returns once the kernel is ready for a new sandbox of a pod: whichever address that gets is closed.
func (e *Enforcer) AwaitRules(ctx context.Context, uid types.UID) error {
	// A change has the table checked.
	return e.await(ctx, uid, e.change(func() bool { return true }))
}

// Open returns once a sandbox's addresses have their pod's rights and no others. Its first container may then start.
func (e *Enforcer) Open(ctx context.Context, uid types.UID, sandbox string) error {
	unlock, err := e.opening.Lock(ctx, sandbox)
	if err != nil {
		return err
	}
	defer unlock()

	// The addresses are taken from whichever pod had them, and its connections are forgotten while they are closed.
	var fresh []netip.Addr
	version := e.change(func() bool {
		if p := e.pods[uid]; p != nil && p.sandbox == sandbox && !p.open {
			fresh = p.Addresses
			e.toClose = append(e.toClose, fresh...)
		}
		for otherUID, other := range e.pods {
			if other.open && slices.ContainsFunc(other.Addresses, func(a netip.Addr) bool { return slices.Contains(fresh, a) }) {
				e.close(otherUID, other)
			}
		}
		return true
	})
	if err := e.await(ctx, uid, version); err != nil {
		return err
	}
	if e.mayHavePolicies() {
		steps.Report(ctx, "deleting the conntrack entries of the pod's address")
		if err := e.flows.deleteNow(ctx, fresh); err != nil {
			return err
		}
	}

	version = e.change(func() bool {
		p := e.pods[uid]
		if p == nil || p.sandbox != sandbox || p.closedSandbox == sandbox {
			err = errors.New("the pod's sandbox has stopped")
			return false
		}
		e.setOpen(p, true)
		return e.compile(uid, p)
	})
	if err != nil {
		return err
	}
	return e.await(ctx, uid, version)
}

func (e *Enforcer) mayHavePolicies() bool {
	e.mu.Lock()
	defer e.mu.Unlock()
	return !e.policies.whole() || e.compiler.HasPolicies()
}

// Close takes a sandbox's rights away, before its addresses are given back. It returns after one attempt: while the
// kernel refuses changes, no other pod is opened.
func (e *Enforcer) Close(ctx context.Context, uid types.UID, sandbox string) {
	version := e.change(func() bool {
		p := e.pods[uid]
		return p != nil && p.sandbox == sandbox && e.close(uid, p)
	})
	_ = e.awaitSync(ctx, func() (bool, error) { return e.tried >= version, nil }, nil) // the sandbox is stopped regardless
}

func (e *Enforcer) close(uid types.UID, p *localPod) bool {
	e.setOpen(p, false)
	p.closedSandbox = p.sandbox
	return e.compile(uid, p)
}

// await waits until the kernel has a version of the rules, made from policies that are no older than the pod. A static
// pod goes on without if they cannot be read, since the API server may depend on it.
func (e *Enforcer) await(ctx context.Context, uid types.UID, version uint64) error {
	e.mu.Lock()
	p := e.pods[uid]
	e.mu.Unlock()
	if p == nil {
		return errors.New("the pod has ended")
	}
	var impatient <-chan time.Time
	if p.static {
		impatient = time.After(time.Until(p.seen.Add(staticPatience)))
	}
	return e.awaitSync(ctx, func() (bool, error) {
		if e.applied >= version {
			return p.confirmed || p.static, e.policies.problem()
		}
		hopeless := time.Since(p.seen) >= staticPatience || e.policies.err != nil && e.policies.store == nil
		return p.static && hopeless && e.tried >= version && e.unknown() != nil, e.obstacle
	}, impatient)
}

// awaitSync calls met, under the lock, at once and after each sync or alarm. Its error is shown as the step's progress.
func (e *Enforcer) awaitSync(ctx context.Context, met func() (bool, error), alarm <-chan time.Time) error {
	for {
		e.mu.Lock()
		done, obstacle := met()
		synced := e.synced
		e.mu.Unlock()
		if done {
			return nil
		} else if obstacle != nil {
			steps.Report(ctx, "%v", obstacle)
		}
		select {
		case <-synced:
		case <-alarm:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}
