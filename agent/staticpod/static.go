// Package staticpod owns static pods, which are read from files and from a URL, and their mirror pods. It is the
// counterpart of the kubelet's file and HTTP config sources and its mirror client.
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
	"k8s.io/apimachinery/pkg/util/wait"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/internal/podspec"
	"keelson/internal/wake"
)

const runtimeRetryDelay = time.Second

type Options struct {
	// Path is a folder or one file. Path and URL may be empty.
	NodeName, Path, URL string
	// Header is sent with each request for URL.
	Header                    http.Header
	FileInterval, URLInterval time.Duration
	// ListSandboxes lists the runtime's sandboxes, and blocks until the runtime is up.
	ListSandboxes func(ctx context.Context) ([]*rt.PodSandbox, error)
	// DryRunMirror returns a pod's mirror pod as the API server would store it.
	DryRunMirror func(ctx context.Context, pod *v1.Pod) (*v1.Pod, error)
	// RootDir is the folder of the checkpoint.
	RootDir string
}

// Manifests watches the static pod manifests and turns them into pods.
type Manifests struct {
	options  Options
	onChange func(pods []*v1.Pod)
	held     atomic.Pointer[sets.Set[types.NamespacedName]]
	mirrors  atomic.Pointer[[]*v1.Pod]
	// unchecked is true while an adoption waits for its mirror pod. SetMirrors then wakes Run through mirrorsChanged.
	unchecked      atomic.Bool
	mirrorsChanged wake.Signal

	// Only Run uses the remaining fields.
	checkpoint checkpoint
	sandboxes  []*rt.PodSandbox // found at start, and not yet matched to a manifest
	pods       map[types.UID]*v1.Pod
	logged     sets.Set[problem]
	nextDryRun time.Time
}

// A batch is the latest results of one source: the files or the URL.
type batch struct {
	source  string
	results []readResult
}

// NewManifests reads nothing until Run is called. onChange gets all static pods, and must not modify them. It is
// first called when every source has been read once, and then whenever the pods or a result of Holds change.
func NewManifests(options Options, onChange func(pods []*v1.Pod)) *Manifests {
	return &Manifests{options: options, onChange: onChange, mirrorsChanged: wake.New()}
}

// Holds reports whether a running static pod must be left alone because its manifest cannot be read. If the checkpoint
// has the last good version, onChange gets the pod too. If not, as on the first start after the stock kubelet, only
// Holds keeps the pod from being removed as an orphan.
func (s *Manifests) Holds(namespace, name string) bool {
	held := s.held.Load()
	return held != nil && held.Has(types.NamespacedName{Namespace: namespace, Name: name})
}

// SetMirrors supplies this node's mirror pods in the API. It never blocks.
func (s *Manifests) SetMirrors(mirrors []*v1.Pod) {
	if s.mirrors.Store(&mirrors); s.unchecked.Load() {
		s.mirrorsChanged.Send()
	}
}

// Run reads the sources until ctx ends.
func (s *Manifests) Run(ctx context.Context) error {
	s.checkpoint = loadCheckpoint(s.options.RootDir)
	if (s.options.Path != "" || s.options.URL != "") && !s.findSandboxes(ctx) {
		return nil
	}
	var sources sync.WaitGroup
	defer sources.Wait()
	batches, numSources := make(chan batch), 0
	start := func(source string, run func(ctx context.Context, send func([]readResult))) {
		numSources++
		sources.Go(func() {
			run(ctx, func(results []readResult) {
				select {
				case batches <- batch{source, results}:
				case <-ctx.Done():
				}
			})
		})
	}
	if s.options.Path != "" {
		start(podspec.SourceFile, newFileSource(s.options, s.checkpoint.Entries).run)
	}
	if s.options.URL != "" {
		start(podspec.SourceHTTP, s.options.pollURL)
	}
	latest := map[string][]readResult{}
	for {
		if len(latest) == numSources && ctx.Err() == nil {
			s.update(ctx, slices.Concat(latest[podspec.SourceFile], latest[podspec.SourceHTTP]))
		}
		select {
		case b := <-batches:
			latest[b.source] = b.results
		case <-s.mirrorsChanged:
		case <-ctx.Done():
			return nil
		}
	}
}

// findSandboxes lists the static pods' sandboxes, and retries until that succeeds. It returns false if ctx ends first.
func (s *Manifests) findSandboxes(ctx context.Context) bool {
	warned := false
	return wait.PollUntilContextCancel(ctx, runtimeRetryDelay, true, func(ctx context.Context) (bool, error) {
		found, err := s.options.ListSandboxes(ctx)
		if err == nil {
			s.sandboxes = staticSandboxes(found)
			s.checkpoint.forgetUnused(s.sandboxes)
		} else if !warned && ctx.Err() == nil {
			warned = true
			slog.Warn("Static pods wait for the runtime to list its sandboxes", "err", err)
		}
		return err == nil, nil
	}) == nil
}

// update merges the results into the checkpoint, and calls onChange if the pods have changed.
func (s *Manifests) update(ctx context.Context, results []readResult) {
	entries, held, problems := merge(s.checkpoint.Entries, results)
	s.logProblems(problems)
	s.sandboxes = s.checkpoint.takeOver(s.sandboxes, entries, results)
	s.checkpoint.Entries = entries
	s.checkAdoptions(ctx, entries)
	for _, sb := range s.sandboxes {
		held.Insert(podNameOf(sb))
	}
	pods, list := map[types.UID]*v1.Pod{}, make([]*v1.Pod, 0, len(entries))
	for _, e := range entries {
		uid := s.checkpoint.uid(e.Digest)
		if pods[uid] = s.pods[uid]; pods[uid] == nil {
			pods[uid] = newPod(e.manifest, uid, time.Now())
			slog.Info("Read a static pod", "pod", e.key().String(), "uid", uid, "from", e.Origin)
		}
		list = append(list, pods[uid])
	}
	before := s.held.Swap(&held)
	if before == nil || !before.Equal(held) || !maps.Equal(s.pods, pods) {
		s.pods = pods
		s.onChange(list)
	}
	if err := s.checkpoint.save(); err != nil {
		slog.Warn("Cannot record the last good static pods", "err", err)
	}
}

// logProblems logs each problem once for as long as it lasts.
func (s *Manifests) logProblems(problems []problem) {
	for _, p := range problems {
		if !s.logged.Has(p) {
			slog.Log(context.Background(), p.level, p.summary, "from", p.origin, "err", p.detail)
		}
	}
	s.logged = sets.New(problems...)
}
