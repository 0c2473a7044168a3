// Package images makes sure that a container's image is on the node. It owns
// pull policies, registry credentials, shared pulls, back-off, and the removal of unused images.
package images

import (
	"context"
	_ "crypto/sha256" // A digest parses only if its hash is linked in.
	_ "crypto/sha512"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/distribution/reference"
	"golang.org/x/time/rate"
	"google.golang.org/grpc"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/tools/record"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// Reasons for which a container waits for its image.
const (
	ReasonInvalidName         = "InvalidImageName"
	ReasonInspect             = "ImageInspectError"
	ReasonNeverPull           = "ErrImageNeverPull"
	ReasonPull                = "ErrImagePull"
	ReasonBackOff             = "ImagePullBackOff"
	ReasonRegistryUnavailable = "RegistryUnavailable"
	ReasonSignature           = "SignatureValidationFailed"
)

// An Error says why a container has no image yet.
type Error struct {
	Reason, Message string
	// RetryAt is when another try makes sense. It is zero if only a change of the spec helps.
	RetryAt time.Time
}

func (e *Error) Error() string { return e.Reason + ": " + e.Message }

// Runtime is the part of CRI's image service that pulling needs.
type Runtime interface {
	ImageStatus(context.Context, *rt.ImageStatusRequest, ...grpc.CallOption) (*rt.ImageStatusResponse, error)
	PullImage(context.Context, *rt.PullImageRequest, ...grpc.CallOption) (*rt.PullImageResponse, error)
}

// Secrets gives the pull secrets that a pod names.
type Secrets interface {
	Secret(ctx context.Context, namespace, name string) (*v1.Secret, error)
}

// Accounts gives credential providers a pod's identity.
type Accounts interface {
	Token(ctx context.Context, pod *v1.Pod, audiences []string, expirationSeconds int64) (string, time.Time, error)
	ServiceAccount(ctx context.Context, namespace, name string) (*v1.ServiceAccount, error)
}

// Options are the node's settings for pulls.
type Options struct {
	// Serialize allows one pull at a time. Otherwise MaxParallel is the limit, and 0 is none.
	Serialize   bool
	MaxParallel int
	// QPS and Burst limit how fast pulls start. A QPS of 0 is no limit.
	QPS   float32
	Burst int
	// RootDir is the first place to look for the node's registry credentials.
	RootDir string
	// ProviderConfig is a file or folder of CredentialProviderConfig, or empty.
	ProviderConfig, ProviderBinDir string
	// Accounts may be nil.
	Accounts Accounts
}

// A Puller gets images for all the pods of a node.
type Puller struct {
	runtime   Runtime
	secrets   Secrets
	events    record.EventRecorder
	nodeFiles []string
	providers []*provider

	slots    chan struct{} // nil without a limit
	starts   *rate.Limiter
	pulls    shared[pullKey, download]
	finished atomic.Uint64 // counts successful pulls
	history  history
	uses     uses
}

// New returns a Puller, or says what is wrong with the credential providers.
func New(runtime Runtime, secrets Secrets, events record.EventRecorder, options Options) (*Puller, error) {
	providers, err := loadProviders(options)
	if err != nil {
		return nil, fmt.Errorf("image credential providers: %w", err)
	}
	p := &Puller{
		runtime: runtime, secrets: secrets, events: events,
		nodeFiles: nodeFiles(options.RootDir), providers: providers,
		starts: rate.NewLimiter(rate.Inf, 0),
	}
	if options.QPS > 0 {
		p.starts = rate.NewLimiter(rate.Limit(options.QPS), max(options.Burst, 1))
	}
	switch {
	case options.Serialize:
		p.slots = make(chan struct{}, 1)
	case options.MaxParallel > 0:
		p.slots = make(chan struct{}, options.MaxParallel)
	}
	return p, nil
}

// Forget drops a pod's back-offs.
func (p *Puller) Forget(uid types.UID) { p.history.forget(uid) }

// A name is an image reference in the forms that different parties want.
type name struct {
	// tagged is as the pod wrote it, plus the default tag: "nginx:latest".
	tagged string
	// repository is what credentials are matched against: "docker.io/library/nginx".
	repository string
	// canonical is the same for every spelling: "docker.io/library/nginx:latest".
	canonical string
}

func parseName(image string) (name, error) {
	named, err := reference.ParseNormalizedNamed(image)
	if err != nil {
		return name{}, fmt.Errorf("couldn't parse image name %q: %w", image, err)
	}
	if reference.IsNameOnly(named) {
		image += ":latest"
	}
	return name{tagged: image, repository: named.Name(), canonical: reference.TagNameOnly(named).String()}, nil
}
