package kube

import (
	"maps"
	"slices"
	"testing"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

type memoryStore struct {
	OfflineStore
	items map[string][]byte
}

func (s memoryStore) MarkOnline()                  {}
func (s memoryStore) Put(name string, data []byte) { s.items[name] = data }

func (s memoryStore) Retain(names map[string]bool) {
	maps.DeleteFunc(s.items, func(name string, _ []byte) bool { return !names[name] })
}

func TestAListLeavesJustItsObjectsInTheOfflineStore(t *testing.T) {
	for _, versionsOnly := range []bool{false, true} {
		store := memoryStore{items: map[string][]byte{"shop/gone": {}}}
		m := NewCache(Source[*v1.ServiceList](nil), CacheOptions[*v1.Service]{VersionsOnly: versionsOnly, OfflineStore: store})
		err := reflectorStore[*v1.Service]{m}.Replace([]any{&v1.Service{ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: "web"}}}, "")
		if kept := slices.Collect(maps.Keys(store.items)); err != nil || !slices.Equal(kept, []string{"shop/web"}) {
			t.Errorf("with VersionsOnly = %v the store has %q, %v", versionsOnly, kept, err)
		}
	}
}
