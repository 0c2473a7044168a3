package node

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	v1 "k8s.io/api/core/v1"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/internal/wake"
)

// Runtime is the part of CRI that speaks of the node as a whole.
type Runtime interface {
	Version(ctx context.Context, in *rt.VersionRequest, opts ...grpc.CallOption) (*rt.VersionResponse, error)
	Status(ctx context.Context, in *rt.StatusRequest, opts ...grpc.CallOption) (*rt.StatusResponse, error)
	UpdateRuntimeConfig(ctx context.Context, in *rt.UpdateRuntimeConfigRequest, opts ...grpc.CallOption) (*rt.UpdateRuntimeConfigResponse, error)
	ListImages(ctx context.Context, in *rt.ListImagesRequest, opts ...grpc.CallOption) (*rt.ListImagesResponse, error)
}

const (
	runtimeTimeout = 10 * time.Second
	// runtimeGrace lets the runtime restart without the node turning NotReady.
	runtimeGrace = 30 * time.Second
	// CRI has no event for a change of Status, so it is polled: often while pods
	// wait for it, and seldom otherwise.
	unreadyPoll = 500 * time.Millisecond
	readyPoll   = 5 * time.Second
)

var errNotAsked = errors.New("the container runtime has not yet reported on its network")

// runtimeState is the runtime's last answer, and how asking has gone since.
type runtimeState struct {
	// seen says that it has answered at least once, and down that it has now
	// been silent for longer than the grace period.
	seen, down bool
	// failure is why the last question went unanswered.
	failure error

	notReady, network error
	version           string
	handlers          []*rt.RuntimeHandler
	features          *rt.RuntimeFeatures
}

func (r runtimeState) silence() string { return cmp.Or(message(r.failure), "it has not answered yet") }

func (r runtimeState) describe(node *v1.NodeStatus) {
	node.NodeInfo.ContainerRuntimeVersion = r.version
	node.RuntimeHandlers, node.Features = nil, nil
	for _, handler := range r.handlers {
		node.RuntimeHandlers = append(node.RuntimeHandlers, v1.NodeRuntimeHandler{
			Name: handler.Name,
			Features: &v1.NodeRuntimeHandlerFeatures{
				RecursiveReadOnlyMounts: new(handler.GetFeatures().GetRecursiveReadOnlyMounts()),
				UserNamespaces:          new(handler.GetFeatures().GetUserNamespaces()),
			},
		})
	}
	// Runtimes list them in map order, which would look like a change each time.
	slices.SortFunc(node.RuntimeHandlers, func(a, b v1.NodeRuntimeHandler) int { return strings.Compare(a.Name, b.Name) })
	if r.features != nil {
		node.Features = &v1.NodeFeatures{SupplementalGroupsPolicy: new(r.features.SupplementalGroupsPolicy)}
	}
}

// explained is a runtime that says more of why its network is not ready.
type explained struct {
	Runtime
	explain func(ctx context.Context, message string) []string
}

func (e explained) Status(ctx context.Context, in *rt.StatusRequest, opts ...grpc.CallOption) (*rt.StatusResponse, error) {
	reply, err := e.Runtime.Status(ctx, in, opts...)
	for _, c := range reply.GetStatus().GetConditions() {
		if c.Type == rt.NetworkReady && !c.Status {
			// Half the time, so that a plugin that hangs does not make the runtime seem silent.
			call, cancel := context.WithTimeout(ctx, runtimeTimeout/2)
			c.Message = strings.Join(append([]string{c.Message}, e.explain(call, c.Message)...), "; ")
			cancel()
		}
	}
	return reply, err
}

// followRuntime keeps the runtime's state among the facts, and the runtime told of the pod CIDR.
func (n *Node) followRuntime(ctx context.Context) {
	var (
		state    = n.known().runtime
		answered = time.Now()
		cidr     cidrNotice
		delay    time.Duration
	)
	for {
		next, err := askRuntime(ctx, n.runtime)
		if ctx.Err() != nil {
			return
		}
		if err == nil {
			state, answered = next, time.Now()
		} else {
			state.failure, state.down = err, time.Since(answered) >= runtimeGrace
			// A runtime that comes back may have forgotten it.
			cidr.sent = ""
		}
		n.update(func(f *facts) { f.runtime = state })
		n.runtimeTried.open()
		if state.seen {
			n.runtimeSeen.open()
		}
		if err == nil && cidr.send(ctx, n.runtime, strings.Join(n.PodCIDRs(), ",")) {
			// The CIDR may be all that the network was waiting for.
			delay = 0
		}

		wait := readyPoll
		if err != nil || state.notReady != nil || state.network != nil {
			delay = longer(delay, unreadyPoll)
			wait = delay
		} else {
			delay = 0
		}
		if !wake.Sleep(ctx, wait, n.askRuntime) {
			return
		}
	}
}

func askRuntime(ctx context.Context, runtime Runtime) (runtimeState, error) {
	ctx, cancel := context.WithTimeout(ctx, runtimeTimeout)
	defer cancel()
	reply, err := runtime.Status(ctx, &rt.StatusRequest{})
	if err != nil {
		return runtimeState{}, err
	}
	release, err := runtime.Version(ctx, &rt.VersionRequest{})
	if err != nil {
		return runtimeState{}, err
	}
	return runtimeState{
		seen:     true,
		notReady: unmet(reply.GetStatus(), rt.RuntimeReady, "container runtime not ready"),
		network:  unmet(reply.GetStatus(), rt.NetworkReady, "container runtime network not ready"),
		version:  release.RuntimeName + "://" + release.RuntimeVersion,
		handlers: reply.RuntimeHandlers, features: reply.Features,
	}, nil
}

// unmet returns an error, in the form that people search for, unless the condition holds.
func unmet(reported *rt.RuntimeStatus, kind, summary string) error {
	for _, condition := range reported.GetConditions() {
		if condition.Type != kind {
			continue
		}
		if condition.Status {
			return nil
		}
		return fmt.Errorf("%s: %s=false reason:%s message:%s", summary, kind, condition.Reason, condition.Message)
	}
	return fmt.Errorf("%s: the runtime does not report %s", summary, kind)
}

// A cidrNotice remembers what the runtime was told of the pod CIDR, and what it objected.
type cidrNotice struct{ sent, refusal string }

// send reports whether the runtime has just learned something new.
func (c *cidrNotice) send(ctx context.Context, runtime Runtime, cidrs string) bool {
	if cidrs == "" || cidrs == c.sent {
		return false
	}
	call, cancel := context.WithTimeout(ctx, runtimeTimeout)
	defer cancel()
	_, err := runtime.UpdateRuntimeConfig(call, &rt.UpdateRuntimeConfigRequest{
		RuntimeConfig: &rt.RuntimeConfig{NetworkConfig: &rt.NetworkConfig{PodCidr: cidrs}},
	})
	switch {
	case err == nil || status.Code(err) == codes.Unimplemented:
		*c = cidrNotice{sent: cidrs}
	case ctx.Err() == nil && err.Error() != c.refusal:
		c.refusal = err.Error()
		slog.Warn("Cannot give the pod CIDR to the runtime; retrying", "cidr", cidrs, "err", err)
	}
	return err == nil
}
