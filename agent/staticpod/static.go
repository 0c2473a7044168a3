// Package staticpod owns the pods that do not come from the API server: static
// pods, read from files and from a URL, and their mirror pods.
package staticpod

import (
	"context"
	"log/slog"
	"maps"
	"net/http"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/internal/podspec"
	"keelson/internal/wake"
)

const runtimeRetry = time.Second

// StaticOptions say where manifests are.
type StaticOptions struct {
	// Path is a folder or one file. Path and URL may be empty.
	NodeName, Path, URL string
	// Header is sent with each request for URL.
	Header                    http.Header
	FileInterval, URLInterval time.Duration
	// Running lists the runtime's sandboxes, and blocks until the runtime is up.
	Running func(ctx context.Context) ([]*rt.PodSandbox, error)
	// Admit returns what the API server would store as a pod's mirror.
	Admit func(ctx context.Context, pod *v1.Pod) (*v1.Pod, error)
	// RootDir holds the record of the last good manifests.
	RootDir string
}

// Static follows the manifests of static pods.
type Static struct {
	options  StaticOptions
	onChange func(pods []*v1.Pod)
	held     atomic.Pointer[sets.Set[types.NamespacedName]]
	mirrors  atomic.Pointer[[]*v1.Pod]
	// unchecked is true while an adoption waits for its mirror pod, and mirrored then wakes Run.
	unchecked atomic.Bool
	mirrored  wake.Signal

	// The rest belongs to Run.
	record    record
	sandboxes []sandbox // found at start, and not yet accounted for
	pods      map[types.UID]*v1.Pod
	reported  sets.Set[problem]
	checkAt   time.Time
}

// A batch is everything that one source, files or the URL, has at one moment.
type batch struct {
	source   string
	readings []reading
}

// NewStatic prepares to follow manifests. onChange gets the whole set of pods,
// which it must not modify, first when every source has been tried once, and
// then whenever the set or an answer of Holds changes.
func NewStatic(options StaticOptions, onChange func(pods []*v1.Pod)) *Static {
	return &Static{options: options, onChange: onChange, mirrored: wake.New()}
}

// Holds reports whether a running static pod must be left alone because its
// manifest cannot be read. If the last good version is on record, the pod is in
// the set too. If not, as on the first start after the kubelet, only Holds vouches for it.
func (s *Static) Holds(namespace, name string) bool {
	held := s.held.Load()
	return held != nil && held.Has(types.NamespacedName{Namespace: namespace, Name: name})
}

// SetMirrors gives this node's mirror pods in the API. It never blocks.
func (s *Static) SetMirrors(mirrors []*v1.Pod) {
	if s.mirrors.Store(&mirrors); s.unchecked.Load() {
		s.mirrored.Send()
	}
}

// Run follows the sources until ctx ends.
func (s *Static) Run(ctx context.Context) error {
	s.record = loadRecord(s.options.RootDir)
	if (s.options.Path != "" || s.options.URL != "") && !s.findSandboxes(ctx) {
		return nil
	}
	var sources sync.WaitGroup
	defer sources.Wait()
	batches, waiting := make(chan batch), 0
	start := func(source string, follow func(ctx context.Context, send func([]reading))) {
		waiting++
		sources.Go(func() {
			follow(ctx, func(readings []reading) {
				select {
				case batches <- batch{source, readings}:
				case <-ctx.Done():
				}
			})
		})
	}
	if s.options.Path != "" {
		start(podspec.SourceFile, newFiles(s.options, s.record.Entries).follow)
	}
	if s.options.URL != "" {
		start(podspec.SourceHTTP, newRemote(s.options).follow)
	}
	latest := map[string][]reading{}
	for {
		if len(latest) == waiting && ctx.Err() == nil {
			s.update(ctx, slices.Concat(latest[podspec.SourceFile], latest[podspec.SourceHTTP]))
		}
		select {
		case b := <-batches:
			latest[b.source] = b.readings
		case <-s.mirrored:
		case <-ctx.Done():
			return nil
		}
	}
}

func (s *Static) findSandboxes(ctx context.Context) bool {
	for logged := false; ; logged = true {
		found, err := s.options.Running(ctx)
		if err == nil {
			s.sandboxes = staticSandboxes(found)
			s.record.forgetUnused(s.sandboxes)
			return true
		}
		if !logged && ctx.Err() == nil {
			slog.Warn("Static pods wait for the runtime to list its sandboxes", "err", err)
		}
		if !wake.Sleep(ctx, runtimeRetry, nil) {
			return false
		}
	}
}

// update publishes the pods that the readings call for.
func (s *Static) update(ctx context.Context, readings []reading) {
	entries, held, problems := merge(s.record.Entries, readings)
	s.report(problems)
	s.sandboxes = s.record.takeOver(s.sandboxes, entries, readings)
	s.record.Entries = entries
	s.checkAdoptions(ctx, entries)
	for _, sb := range s.sandboxes {
		held.Insert(sb.pod)
	}
	pods, list := map[types.UID]*v1.Pod{}, make([]*v1.Pod, 0, len(entries))
	for _, e := range entries {
		uid := s.record.uid(e.Digest)
		if pods[uid] = s.pods[uid]; pods[uid] == nil {
			pods[uid] = identify(e.manifest, uid, time.Now())
			slog.Info("Read a static pod", "pod", e.key().String(), "uid", uid, "from", e.Origin)
		}
		list = append(list, pods[uid])
	}
	before := s.held.Swap(&held)
	if before == nil || !before.Equal(held) || !maps.Equal(s.pods, pods) {
		s.pods = pods
		s.onChange(list)
	}
	if err := s.record.save(); err != nil {
		slog.Warn("Cannot record the last good static pods", "err", err)
	}
}

// report logs each problem once for as long as it lasts.
func (s *Static) report(problems []problem) {
	for _, p := range problems {
		if !s.reported.Has(p) {
			slog.Log(context.Background(), p.level, p.summary, "from", p.origin, "err", p.detail)
		}
	}
	s.reported = sets.New(problems...)
}
