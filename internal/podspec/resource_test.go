package podspec

import (
	"testing"

	v1 "k8s.io/api/core/v1"
)

func TestAnExtendedResourceHasAValidNameInAnotherDomain(t *testing.T) {
	for name, want := range map[v1.ResourceName]bool{
		"example.com/gpu": true, "cpu": false, "hugepages-2Mi": false, "kubernetes.io/gpu": false, "node.kubernetes.io/gpu": false,
		"requests.example.com/gpu": false, "example.com/two words": false, "example.com/a/b": false,
	} {
		if got := IsExtended(name); got != want {
			t.Errorf("%s: got %t", name, got)
		}
	}
}
