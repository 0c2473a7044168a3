package main

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"

	"keelson/test/harness/labtest"
)

// A tally is what the pods of one node have shown. Its keys are "pod container", or the name of a Job.
type tally struct {
	// runs comes from the containers' own journal.
	runs map[string]int
	// restarts holds the restart counts beyond those that the container's own crash explains.
	restarts map[string]int
	// failedPods counts the failed pods of each Job.
	failedPods map[string]int
}

// see notes what a pod's status says, before the pod is deleted.
func (n *node) see(pod *v1.Pod) {
	n.mu.Lock()
	defer n.mu.Unlock()
	for _, s := range slices.Concat(pod.Status.InitContainerStatuses, pod.Status.ContainerStatuses) {
		n.tally.restarts[pod.Name+" "+s.Name] = max(int(s.RestartCount)+1-runsOf(s.Name), 0)
		for _, end := range []*v1.ContainerStateTerminated{s.State.Terminated, s.LastTerminationState.Terminated} {
			// These are containerd's words. Keelson has others for a container that it misses.
			if end != nil && (end.Reason == "Unknown" && end.ExitCode == 255 || end.Reason == "StartError") {
				n.givenUp = append(n.givenUp, strings.TrimPrefix(end.ContainerID, "containerd://"))
			}
			if end != nil && end.Reason == "ContainerStatusUnknown" {
				n.inDoubt = append(n.inDoubt, strings.TrimPrefix(end.ContainerID, "containerd://"))
			}
		}
	}
}

// checkRepeats records a problem for each repeat, restart and failure that the history of that very container does not explain.
func (t tally) checkRepeats(b *results, histories map[string]*history) {
	b.count("containers that ran", len(t.runs))
	for name := range t.runs {
		if histories[name] == nil { // containerd stopped before it had logged a reply
			histories[name] = &history{}
		}
	}
	failures := map[string][]string{}
	for _, name := range slices.Sorted(maps.Keys(histories)) {
		h := histories[name]
		pod, container, _ := strings.Cut(name, " ")
		causes := slices.Concat(h.spoiled, slices.Repeat([]string{refusedStart}, h.refused))
		// A run that was spoiled before it wrote to the journal must not cover for a sound one too many.
		b.problem(labtest.Want(h.sound <= runsOf(container), "container %s of pod %s was started soundly %d times", container, pod, h.sound))
		if container == once {
			b.excuse(repeats, name, t.runs[name]-1, nil)
		} else {
			b.excuse(repeats, name, t.runs[name]-runsOf(container), h.spoiled)
		}
		b.excuse(shownRestarts, name, t.restarts[name], causes)
		job := pod[:max(strings.LastIndex(pod, "-"), 0)]
		failures[job] = append(failures[job], causes...)
	}
	for _, job := range slices.Sorted(maps.Keys(t.failedPods)) {
		b.excuse(failedJobPods, job, t.failedPods[job], failures[job])
	}
}

const refusedStart = "containerd could not start it, with a full disk or as containerd stopped"

// excuse counts and prints n cases if each has a cause. Otherwise they are a problem.
func (b *results) excuse(what, whose string, n int, causes []string) {
	switch {
	case n > len(causes):
		b.problem(fmt.Errorf("%s: %d of %s, with these causes only: %q", what, n, whose, causes))
	case n > 0:
		b.count(what+excusedByLog, n)
		fmt.Printf("EXCUSED %s: %d of %s: %s\n", what, n, whose, strings.Join(causes, "; "))
	}
}
