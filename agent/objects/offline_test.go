package objects

import (
	"context"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"keelson/internal/kube"
)

type fakeOfflineStore struct {
	kube.OfflineStore
	items   map[string][]byte
	offline bool
}

func (s *fakeOfflineStore) Put(name string, data []byte)     { s.items[name] = data }
func (s *fakeOfflineStore) Items() (map[string][]byte, bool) { return s.items, true }
func (s *fakeOfflineStore) Offline() bool                    { return s.offline }

func TestAnExpiredTokenServesOnlyOfflineAndForItsOwnAudience(t *testing.T) {
	saved, key := &fakeOfflineStore{items: map[string][]byte{}}, tokenKey{audiences: "vault"}
	(&token{value: "old", expiresAt: time.Now().Add(-time.Hour)}).saveOffline(saved, key)
	for _, c := range []struct {
		offline bool
		key     tokenKey
		want    string
	}{{true, key, "old"}, {false, key, ""}, {true, tokenKey{audiences: "other"}, ""}} {
		var got token
		saved.offline = c.offline
		got.loadOffline(saved, c.key)
		if got.value != c.want || got.valid() != (c.want != "") {
			t.Errorf("%+v: got %q, valid: %t", c, got.value, got.valid())
		}
	}
}

func TestASavedClaimServesOnlyItsPodAndOnlyOffline(t *testing.T) {
	saved := &fakeOfflineStore{items: map[string][]byte{}, offline: true}
	kube.SaveOffline(saved, "persistentvolumeclaim/shop/data", &v1.PersistentVolumeClaim{ObjectMeta: metav1.ObjectMeta{Name: "data"}})
	store := New(nil) // so that any read which is not served from the offline store fails
	store.pods["owner"] = trackedPod{offline: saved}
	served := func(ctx context.Context) bool {
		claim, err := store.PersistentVolumeClaim(ctx, "shop", "data")
		return err == nil && claim.Name == "data"
	}
	owner := kube.ForPod(t.Context(), "owner")
	if !served(owner) || served(kube.ForPod(t.Context(), "another")) {
		t.Error("the claim is not served to its pod alone")
	}
	if saved.offline = false; served(owner) {
		t.Error("the kept claim is served although the node is not offline")
	}
}
