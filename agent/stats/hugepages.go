package stats

import (
	"strings"

	v1 "k8s.io/api/core/v1"
)

// excludeHugePages lowers the root's memory limit to what the machine has beside its huge pages. No cgroup counts
// those as memory in use, so they would seem available.
func (s *Stats) excludeHugePages(root *sample) {
	if !s.options.Gates.On("HugepageAwareEviction") {
		return
	}
	capacity, reserved := s.options.Node().Status.Capacity, int64(0)
	for name, amount := range capacity {
		if strings.HasPrefix(string(name), v1.ResourceHugePagesPrefix) {
			reserved += amount.Value()
		}
	}
	// A node in a container may have a lower limit of its own, of which the host's huge pages are no part.
	if rest := capacity.Memory().Value() - reserved; reserved > 0 && rest > 0 {
		root.limits.Memory = min(root.limits.Memory, uint64(rest))
	}
}
