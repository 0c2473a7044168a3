package objects

import (
	"cmp"
	"context"
	"encoding/pem"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	certificatesv1 "k8s.io/api/certificates/v1"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"keelson/internal/kube"
	"keelson/internal/wake"
	"keelson/volumes"
)

type trustBundle = certificatesv1.ClusterTrustBundle

// A bundleWatch follows all ClusterTrustBundles, for as long as a pod uses any. One watch serves any number
// of names and selectors, so only the cluster's administrators decide what it holds.
type bundleWatch struct {
	cache   *kube.Cache[*trustBundle]
	stop    context.CancelFunc
	offline kube.OfflineStore
	// timedOut opens when readers should no longer wait for the first list.
	timedOut *wake.Latch

	// Guarded by the store's mutex.
	pods map[types.UID]*v1.Pod
	// all is the cache's list, which readers share. It is nil after a change.
	all       []*trustBundle
	lastError error
	expiry    *time.Timer
}

// TrustBundles returns all ClusterTrustBundles. Each holds its distinct certificates as plain PEM blocks, sorted.
// It waits only for the first list. Until Forget, a change to a bundle that the pod may use wakes the pod.
func (s *Store) TrustBundles(ctx context.Context, pod *v1.Pod) ([]*certificatesv1.ClusterTrustBundle, error) {
	if s.client == nil {
		return nil, errNoServer
	}
	s.mu.Lock()
	if s.bundles == nil {
		s.bundles = s.watchBundles()
	}
	w := s.bundles
	if w.pods[pod.UID] = pod; w.expiry != nil {
		w.expiry.Stop()
		w.expiry = nil
	}
	s.mu.Unlock()

	select {
	case <-w.cache.Synced():
	case <-w.timedOut.Done():
	case <-ctx.Done():
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if !closed(w.cache.Synced()) {
		return nil, fmt.Errorf("list ClusterTrustBundles: %w", cmp.Or(ctx.Err(), w.lastError, errors.New("the API server has not answered")))
	}
	if w.all == nil {
		w.all = w.cache.List()
	}
	return w.all, nil
}

// watchBundles starts the watch. The caller holds mu.
func (s *Store) watchBundles() *bundleWatch {
	ctx, stop := context.WithCancel(s.ctx)
	w := &bundleWatch{stop: stop, offline: s.client.OfflineStore("clustertrustbundles"), timedOut: wake.NewLatch(), pods: map[types.UID]*v1.Pod{}}
	wakePods := func(concerned func(*v1.Pod) bool) {
		s.mu.Lock()
		defer s.mu.Unlock()
		w.all = nil
		for uid, pod := range w.pods {
			if concerned(pod) {
				s.wake(uid)
			}
		}
	}
	w.cache = kube.NewCache(s.client.ClusterTrustBundles(), kube.CacheOptions[*trustBundle]{
		OfflineStore: w.offline,
		Trim: func(bundle *trustBundle) {
			bundle.Annotations, bundle.Spec.TrustBundle = nil, normalizeAnchors(bundle.Spec.TrustBundle)
		},
		OnChange: func(before, after *trustBundle) {
			if closed(w.cache.Synced()) {
				wakePods(func(pod *v1.Pod) bool { return mayUse(pod, before) || mayUse(pod, after) })
			}
		},
		OnError: func(err error) {
			s.mu.Lock()
			defer s.mu.Unlock()
			if w.lastError = err; !hasOfflineCopy(w.offline) {
				w.timedOut.Open()
			}
		},
	})
	s.spawn(func() {
		s.running.Go(func() { _ = w.cache.Run(ctx) }) // it retries until it is stopped
		defer time.AfterFunc(requestTimeout, w.timedOut.Open).Stop()
		if wake.Await(ctx, w.cache.Synced()) && closed(w.timedOut.Done()) {
			wakePods(func(*v1.Pod) bool { return true })
		}
	})
	return w
}

// leaveBundles takes a pod off the watch, which stops idleWatchTTL after its last pod. The caller holds mu.
func (s *Store) leaveBundles(uid types.UID) {
	w := s.bundles
	if w == nil {
		return
	}
	if delete(w.pods, uid); len(w.pods) > 0 || w.expiry != nil {
		return
	}
	var expiry *time.Timer
	expiry = time.AfterFunc(idleWatchTTL, func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		if w.expiry == expiry {
			w.stop()
			dropOffline(w.offline)
			s.bundles = nil
		}
	})
	w.expiry = expiry
}

// mayUse reports whether a pod names a bundle, which may be nil, or its signer.
func mayUse(pod *v1.Pod, bundle *trustBundle) bool {
	for i := range pod.Spec.Volumes {
		for _, source := range volumes.ProjectedSources(&pod.Spec.Volumes[i]) {
			if p := source.ClusterTrustBundle; p != nil && bundle != nil &&
				(p.Name != nil && *p.Name == bundle.Name || p.SignerName != nil && *p.SignerName == bundle.Spec.SignerName) {
				return true
			}
		}
	}
	return false
}

// normalizeAnchors drops the comments, headers and repeats from a list of certificates, and sorts it.
func normalizeAnchors(text string) string {
	var anchors []string
	for block, rest := pem.Decode([]byte(text)); block != nil; block, rest = pem.Decode(rest) {
		anchors = append(anchors, string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: block.Bytes})))
	}
	slices.Sort(anchors)
	return strings.Join(slices.Compact(anchors), "")
}
