// Package images makes sure that a container's image is on the node. It owns pull policies, registry
// credentials and their verification for images that are present, shared pulls, pull back-off, and image
// garbage collection. Stock's counterparts are the image manager and the image GC manager.
package images

import (
	"context"
	"fmt"
	"maps"
	"math"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"golang.org/x/sync/semaphore"
	"golang.org/x/time/rate"
	"google.golang.org/grpc"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/tools/record"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/internal/crio"
	"keelson/internal/gates"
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
	// RetryAt is the time of the next attempt. It is zero if only a change of the pod's spec can help.
	RetryAt time.Time
}

func (e *Error) Error() string { return e.Reason + ": " + e.Message }

// Runtime is the part of CRI that pulls and garbage collection need.
type Runtime interface {
	ImageStatus(context.Context, *rt.ImageStatusRequest, ...grpc.CallOption) (*rt.ImageStatusResponse, error)
	ListImages(context.Context, *rt.ListImagesRequest, ...grpc.CallOption) (*rt.ListImagesResponse, error)
	PullImage(context.Context, *rt.PullImageRequest, ...grpc.CallOption) (*rt.PullImageResponse, error)
	RemoveImage(context.Context, *rt.RemoveImageRequest, ...grpc.CallOption) (*rt.RemoveImageResponse, error)
	Status(context.Context, *rt.StatusRequest, ...grpc.CallOption) (*rt.StatusResponse, error)
	ListContainers(context.Context, *rt.ListContainersRequest, ...grpc.CallOption) (*rt.ListContainersResponse, error)
	ContainerStatus(context.Context, *rt.ContainerStatusRequest, ...grpc.CallOption) (*rt.ContainerStatusResponse, error)
	// CRIO returns nil for another runtime.
	CRIO(context.Context) *crio.Config
}

// Secrets gets a pod's image pull secrets.
type Secrets interface {
	Secret(ctx context.Context, namespace, name string) (*v1.Secret, error)
}

// Accounts gets the service accounts and tokens that credential providers are sent.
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
	// ProviderConfig is a file or directory of CredentialProviderConfig, or empty.
	ProviderConfig, ProviderBinDir string
	// Accounts may be nil.
	Accounts Accounts
	Gates    gates.Set
	// Metrics may be nil.
	Metrics prometheus.Registerer
}

// A Puller gets images for all the pods of a node.
type Puller struct {
	runtime   Runtime
	secrets   Secrets
	events    record.EventRecorder
	nodeFiles []string
	providers []*provider
	options   Options
	records   *records
	metrics   *metrics

	parallel  *semaphore.Weighted
	rateLimit *rate.Limiter
	pulls     singleflight[pullKey, pullResult]
	finished  atomic.Uint64 // counts successful pulls
	usage     usageTracker

	mu sync.Mutex
	// failures holds each back-off until a pull succeeds or the pod is forgotten.
	failures map[podImage]failure
}

// New returns a Puller, or says what is wrong with the credential providers or the records of pulls.
func New(runtime Runtime, secrets Secrets, events record.EventRecorder, options Options) (*Puller, error) {
	records, err := loadRecords(options.RootDir)
	if err != nil {
		return nil, fmt.Errorf("read the records of image pulls: %w", err)
	}
	metrics := newMetrics(options.Metrics, records)
	providers, err := loadProviders(options, metrics)
	if err != nil {
		return nil, fmt.Errorf("image credential providers: %w", err)
	}
	parallel := int64(math.MaxInt64)
	if options.Serialize {
		parallel = 1
	} else if options.MaxParallel > 0 {
		parallel = int64(options.MaxParallel)
	}
	qps := rate.Inf
	if options.QPS > 0 {
		qps = rate.Limit(options.QPS)
	}
	return &Puller{
		runtime: runtime, secrets: secrets, events: events, options: options,
		nodeFiles: nodeFiles(options.RootDir), providers: providers, records: records, metrics: metrics,
		parallel: semaphore.NewWeighted(parallel), rateLimit: rate.NewLimiter(qps, max(options.Burst, 1)),
		failures: map[podImage]failure{}, usage: usageTracker{images: map[string]imageUsage{}},
	}, nil
}

// Forget drops all that is kept for a pod.
func (p *Puller) Forget(uid types.UID) {
	p.mu.Lock()
	defer p.mu.Unlock()
	maps.DeleteFunc(p.failures, func(key podImage, _ failure) bool { return key.pod == uid })
}
