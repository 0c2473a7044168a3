package main

import (
	"regexp"
	"strings"
)

// spoiledRuns reads containerd's log, and counts for each "pod container" the runs that containerd
// itself spoiled, which any agent must repeat. It kills a process that has just begun if the caller
// of StartContainer dies or its own disk is full. When it restarts, it loses the exit code of one
// that ends meanwhile, and all hold on one that it was starting.
func spoiledRuns(log string) map[string]int {
	sandbox := regexp.MustCompile(`RunPodSandbox for name:"([^"]+)".* returns sandbox id "(\w+)"`)
	container := regexp.MustCompile(`CreateContainer within sandbox "(\w+)" for name:"([^"]+)".* returns container id "(\w+)"`)
	spoiled := regexp.MustCompile(`(?:failed to start containerd task|failed to update container|Failed to load container status for) "(\w+)"` +
		`(?:: context canceled| state: failed to checkpoint|" error=)|cleaning leaked shim process" id=(\w+)`)
	pods, containers, counts := map[string]string{}, map[string]string{}, map[string]int{}
	for line := range strings.Lines(strings.ReplaceAll(log, `\"`, `"`)) {
		if m := sandbox.FindStringSubmatch(line); m != nil {
			pods[m[2]] = m[1]
		} else if m := container.FindStringSubmatch(line); m != nil {
			containers[m[3]] = pods[m[1]] + " " + m[2]
		} else if m := spoiled.FindStringSubmatch(line); m != nil && containers[m[1]+m[2]] != "" {
			counts[containers[m[1]+m[2]]]++
			delete(containers, m[1]+m[2])
		}
	}
	return counts
}
