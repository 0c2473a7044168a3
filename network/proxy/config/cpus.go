package config

import (
	"os"
	"runtime"
	"strings"

	"k8s.io/utils/cpuset"
)

// machineCPUs counts the CPUs that are online. runtime.NumCPU counts only those that this
// process may run on, which says nothing of how many connections the machine has.
func machineCPUs() int {
	text, _ := os.ReadFile("/sys/devices/system/cpu/online") // without it, the set is empty
	online, _ := cpuset.Parse(strings.TrimSpace(string(text)))
	return max(online.Size(), runtime.NumCPU())
}
