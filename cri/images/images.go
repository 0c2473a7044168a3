// Package images makes sure that a container's image is on the node. It owns
// pull policies, registry credentials, who may use
// a pulled image, shared pulls, back-off, and the removal of unused images.
package images

import (
	"context"
	"fmt"
	"sync/atomic"
	"time"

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

// Runtime is the part of CRI that pulling needs.
type Runtime interface {
	ImageStatus(context.Context, *rt.ImageStatusRequest, ...grpc.CallOption) (*rt.ImageStatusResponse, error)
	ListImages(context.Context, *rt.ListImagesRequest, ...grpc.CallOption) (*rt.ListImagesResponse, error)
	PullImage(context.Context, *rt.PullImageRequest, ...grpc.CallOption) (*rt.PullImageResponse, error)
	ListContainers(context.Context, *rt.ListContainersRequest, ...grpc.CallOption) (*rt.ListContainersResponse, error)
	ContainerStatus(context.Context, *rt.ContainerStatusRequest, ...grpc.CallOption) (*rt.ContainerStatusResponse, error)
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
	// RootDir holds the records of pulls, and is the first place to look for the node's registry credentials.
	RootDir      string
	Verification Verification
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
	accounts  Accounts

	verification Verification
	records      *records

	slots    chan struct{} // nil without a limit
	starts   *rate.Limiter
	pulls    shared[pullKey, download]
	finished atomic.Uint64 // counts successful pulls
	history  history
	uses     uses
}

// New returns a Puller, or says what is wrong with the credential providers or the records of pulls.
func New(runtime Runtime, secrets Secrets, events record.EventRecorder, options Options) (*Puller, error) {
	providers, err := loadProviders(options)
	if err != nil {
		return nil, fmt.Errorf("image credential providers: %w", err)
	}
	records, err := loadRecords(options.RootDir)
	if err != nil {
		return nil, fmt.Errorf("read the records of image pulls: %w", err)
	}
	p := &Puller{
		runtime: runtime, secrets: secrets, events: events,
		nodeFiles: nodeFiles(options.RootDir), providers: providers, accounts: options.Accounts,
		verification: options.Verification, records: records,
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
