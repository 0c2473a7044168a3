package objects

import (
	"encoding/json"
	"fmt"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	certificatesv1 "k8s.io/api/certificates/v1"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
)

func pemBlock(body string) string {
	return "-----BEGIN CERTIFICATE-----\n" + body + "\n-----END CERTIFICATE-----\n"
}

// sendBundle delivers an event about a ClusterTrustBundle to each watch.
func (s *server) sendBundle(event, name, signer, text string) {
	s.with(func() {
		s.version++
		bundle := &trustBundle{
			TypeMeta:   metav1.TypeMeta{APIVersion: "certificates.k8s.io/v1", Kind: "ClusterTrustBundle"},
			ObjectMeta: metav1.ObjectMeta{Name: name, ResourceVersion: fmt.Sprint(s.version)},
			Spec:       certificatesv1.ClusterTrustBundleSpec{SignerName: signer, TrustBundle: text},
		}
		for w := range s.watches {
			_ = json.NewEncoder(w).Encode(metav1.WatchEvent{Type: event, Object: runtime.RawExtension{Object: bundle}})
		}
	})
	synctest.Wait()
}

func TestTrustBundlesAreWatchedOnlyWhileAPodUsesThem(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		store, api := start(t)
		sources := []v1.VolumeProjection{{ClusterTrustBundle: &v1.ClusterTrustBundleProjection{SignerName: new("a.test/ca")}}}
		pod := &v1.Pod{
			ObjectMeta: metav1.ObjectMeta{UID: "a"},
			Spec:       v1.PodSpec{Volumes: []v1.Volume{{VolumeSource: v1.VolumeSource{Projected: &v1.ProjectedVolumeSource{Sources: sources}}}}},
		}
		var wakes atomic.Int32
		want := func(when string, bundles int, woken int32) []*trustBundle {
			t.Helper()
			all, err := store.TrustBundles(t.Context(), pod)
			if got := wakes.Swap(0); err != nil || len(all) != bundles || got != woken {
				t.Fatalf("%s: %d bundles (%v) and %d wakes, want %d and %d", when, len(all), err, got, bundles, woken)
			}
			return all
		}
		store.Track(pod, func() { wakes.Add(1) })
		api.setDown(true)
		if _, err := store.TrustBundles(t.Context(), pod); !strings.Contains(fmt.Sprint(err), "the server is down") {
			t.Fatalf("before the first list: got %v", err)
		}
		api.setDown(false)
		time.Sleep(10 * time.Second)
		want("after the first list", 0, 1)

		api.sendBundle("ADDED", "a.test:ca:1", "a.test/ca", "a comment\n"+pemBlock("Qg==")+pemBlock("Note: old\n\nQQ==")+pemBlock("Qg=="))
		if got := want("after its signer's bundle", 1, 1)[0].Spec.TrustBundle; got != pemBlock("QQ==")+pemBlock("Qg==") {
			t.Errorf("the bundle holds %q", got)
		}
		api.sendBundle("ADDED", "other", "", pemBlock("QQ=="))
		want("after another bundle", 2, 0)
		api.sendBundle("DELETED", "a.test:ca:1", "a.test/ca", "")
		want("after a deletion", 1, 1)

		store.Forget(pod.UID)
		if time.Sleep(idleWatchTTL - time.Second); api.open() != 1 {
			t.Error("the watch was not kept for the next pod")
		}
		if time.Sleep(2 * time.Second); api.open() != 0 {
			t.Error("the watch outlived its pods")
		}
	})
}
