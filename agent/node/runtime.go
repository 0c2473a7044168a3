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

// Runtime is the part of CRI that concerns the node as a whole.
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
	// CRI has no event for a change of Status, so it is polled: often while the runtime is not ready, and seldom
	// otherwise.
	maxUnreadyPollInterval = 500 * time.Millisecond
	readyPollInterval      = 5 * time.Second
)

var errNotPolled = errors.New("the container runtime has not yet reported on its network")

// runtimeState is the runtime's last response, and the result of the polls since.
type runtimeState struct {
	// seen is true once a poll has succeeded. down is true while polls have failed for longer than runtimeGrace.
	seen, down bool
	// failure is the error of the last poll.
	failure error

	// notReady and network are nil if the conditions RuntimeReady and NetworkReady are true.
	notReady, network error
	version           string
	handlers          []*rt.RuntimeHandler
	features          *rt.RuntimeFeatures
}

func (r runtimeState) setStatus(node *v1.NodeStatus) {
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

// pollRuntime keeps the runtime's state up to date, and sends the pod CIDR to the runtime.
func (n *Node) pollRuntime(ctx context.Context) {
	state, lastSuccess := n.snapshot().runtime, time.Now()
	var cidr podCIDRUpdater
	initial := wake.Backoff(initialRetryDelay, maxUnreadyPollInterval)
	for backoff := initial; ; {
		next, err := n.readRuntime(ctx)
		if ctx.Err() != nil {
			return
		}
		if err == nil {
			state, lastSuccess = next, time.Now()
		} else {
			state.failure, state.down = err, time.Since(lastSuccess) >= runtimeGrace
			// The runtime may lose the pod CIDR when it restarts, so send it again.
			cidr.sent = ""
		}
		n.update(func(local *localState) { local.runtime = state })
		n.runtimePolled.Open()
		if state.seen {
			n.runtimeSeen.Open()
		}
		if err == nil && cidr.send(ctx, n.options.Runtime, strings.Join(n.PodCIDRs(), ",")) {
			// The network may have been waiting only for the CIDR, so poll again soon.
			backoff = initial
		}

		delay := readyPollInterval
		if err != nil || state.notReady != nil || state.network != nil {
			delay = backoff.Step()
		} else {
			backoff = initial
		}
		if !wake.Sleep(ctx, delay, n.wakeRuntime) {
			return
		}
	}
}

// readRuntime makes the CRI calls Status and Version.
func (n *Node) readRuntime(ctx context.Context) (runtimeState, error) {
	ctx, cancel := context.WithTimeout(ctx, runtimeTimeout)
	defer cancel()
	reply, err := n.options.Runtime.Status(ctx, &rt.StatusRequest{})
	if err != nil {
		return runtimeState{}, err
	}
	for _, c := range reply.GetStatus().GetConditions() {
		if c.Type == rt.NetworkReady && !c.Status {
			// Half the timeout, so that a CNI plugin that hangs does not make the runtime look down.
			call, cancel := context.WithTimeout(ctx, runtimeTimeout/2)
			c.Message = strings.Join(append([]string{c.Message}, n.options.ExplainNetwork(call, c.Message)...), "; ")
			cancel()
		}
	}
	release, err := n.options.Runtime.Version(ctx, &rt.VersionRequest{})
	if err != nil {
		return runtimeState{}, err
	}
	return runtimeState{
		seen:     true,
		notReady: conditionError(reply.GetStatus(), rt.RuntimeReady, "container runtime not ready"),
		network:  conditionError(reply.GetStatus(), rt.NetworkReady, "container runtime network not ready"),
		version:  release.RuntimeName + "://" + release.RuntimeVersion,
		handlers: reply.RuntimeHandlers, features: reply.Features,
	}, nil
}

// conditionError returns nil if the runtime condition is true. The error has stock's format, which users search for.
func conditionError(reported *rt.RuntimeStatus, kind, summary string) error {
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

// A podCIDRUpdater remembers the pod CIDR that the runtime has accepted, and the last error that was logged.
type podCIDRUpdater struct{ sent, lastError string }

// send calls UpdateRuntimeConfig if the CIDRs have changed, and reports whether the runtime has just accepted them.
func (c *podCIDRUpdater) send(ctx context.Context, runtime Runtime, cidrs string) bool {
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
		*c = podCIDRUpdater{sent: cidrs}
	case ctx.Err() == nil && err.Error() != c.lastError:
		c.lastError = err.Error()
		slog.Warn("Cannot give the pod CIDR to the runtime; retrying", "cidr", cidrs, "err", err)
	}
	return err == nil
}

const (
	maxNamesPerImage = 5
	// imagePollInterval bounds the time to notice an image that another program has pulled or removed.
	imagePollInterval = time.Minute
	// minImageListInterval coalesces a burst of pulls into one Node update.
	minImageListInterval = 2 * time.Second
)

// pollImages keeps the list for status.images up to date.
func (n *Node) pollImages(ctx context.Context) {
	if !n.runtimeSeen.Wait(ctx) {
		return
	}
	for {
		call, cancel := context.WithTimeout(ctx, n.cfg.RuntimeRequestTimeout.Duration)
		reply, err := n.options.Runtime.ListImages(call, &rt.ListImagesRequest{})
		cancel()
		if err == nil {
			images := largestImages(reply.Images, int(*n.cfg.NodeStatusMaxImages))
			n.update(func(local *localState) { local.images = images })
		} else {
			slog.Debug("Cannot list images for the Node's status", "err", err)
		}
		if !wake.Sleep(ctx, minImageListInterval, nil) || !wake.Sleep(ctx, imagePollInterval, n.wakeImages) {
			return
		}
	}
}

// largestImages returns up to limit images, or all if it is negative, in an order
// that does not depend on the runtime's. The result is never nil.
func largestImages(listed []*rt.Image, limit int) []v1.ContainerImage {
	listed = slices.SortedFunc(slices.Values(listed), func(a, b *rt.Image) int {
		return cmp.Or(cmp.Compare(b.Size, a.Size), strings.Compare(a.Id, b.Id))
	})
	if limit >= 0 {
		listed = listed[:min(limit, len(listed))]
	}
	images := make([]v1.ContainerImage, 0, len(listed))
	for _, image := range listed {
		names := slices.Concat(slices.Sorted(slices.Values(image.RepoDigests)), slices.Sorted(slices.Values(image.RepoTags)))
		images = append(images, v1.ContainerImage{Names: names[:min(maxNamesPerImage, len(names))], SizeBytes: int64(image.Size)})
	}
	return images
}
