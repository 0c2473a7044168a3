package objects

import (
	"maps"
	"slices"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
)

// SecretValues returns what is at hand of the Secrets that a pod names, and its tokens. It makes no request.
func (s *Store) SecretValues(uid types.UID) (values [][]byte) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for ref := range s.pods[uid].references {
		if object, exists := s.watches[ref].get(); exists && ref.kind == secret {
			values = slices.AppendSeq(values, maps.Values(object.(*v1.Secret).Data))
		}
	}
	for _, t := range s.tokens[uid] {
		values = append(values, []byte(t.value))
	}
	return values
}
