package kube

import (
	"maps"
	"slices"
	"testing"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

type memoryShelf struct {
	OfflineStore
	items map[string][]byte
}

func (s memoryShelf) Heard()                       {}
func (s memoryShelf) Put(name string, data []byte) { s.items[name] = data }

func (s memoryShelf) Retain(names map[string]bool) {
	maps.DeleteFunc(s.items, func(name string, _ []byte) bool { return !names[name] })
}

func TestAListLeavesJustItsObjectsOnTheShelf(t *testing.T) {
	for _, passOn := range []bool{false, true} {
		shelf := memoryShelf{items: map[string][]byte{"shop/gone": {}}}
		m := NewCache(Source[*v1.ServiceList](nil), CacheOptions[*v1.Service]{PassOn: passOn, OfflineStore: shelf})
		err := mirrorStore[*v1.Service]{m}.Replace([]any{&v1.Service{ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: "web"}}}, "")
		if kept := slices.Collect(maps.Keys(shelf.items)); err != nil || !slices.Equal(kept, []string{"shop/web"}) {
			t.Errorf("with PassOn = %v the shelf has %q, %v", passOn, kept, err)
		}
	}
}
