package shutdown

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"
	kubeletv1beta1 "k8s.io/kubelet/config/v1beta1"
)

// systemCriticalPriority is the lowest priority of the system's priority classes.
const systemCriticalPriority = 2_000_000_000

// maxSeconds is the longest period of a stage: a year.
const maxSeconds = 365 * 24 * 3600

// A stage is the grace period for the pods from its priority up to the next stage's.
type stage struct {
	priority int32
	period   time.Duration
}

// stages are in the order in which they stop: the lowest priority first.
type stages []stage

func parseStages(cfg *kubeletv1beta1.KubeletConfiguration) (stages, error) {
	whole, last := cfg.ShutdownGracePeriod.Duration, cfg.ShutdownGracePeriodCriticalPods.Duration
	switch {
	case whole < 0 || whole > 0 && whole < time.Second:
		return nil, fmt.Errorf("shutdownGracePeriod: got %s, want 0s or at least 1s", whole)
	case last < 0 || last > whole:
		return nil, fmt.Errorf("shutdownGracePeriodCriticalPods: got %s, want a part of shutdownGracePeriod (%s)", last, whole)
	case whole > 0 && len(cfg.ShutdownGracePeriodByPodPriority) > 0:
		return nil, errors.New("shutdownGracePeriodByPodPriority cannot be set together with shutdownGracePeriod")
	case whole > 0:
		return stages{{0, whole - last}, {systemCriticalPriority, last}}, nil
	}
	var all stages
	for i, s := range cfg.ShutdownGracePeriodByPodPriority {
		if seconds := s.ShutdownGracePeriodSeconds; seconds < 0 || seconds > maxSeconds {
			return nil, fmt.Errorf("shutdownGracePeriodByPodPriority[%d].shutdownGracePeriodSeconds: got %d, want 0 to %d", i, seconds, maxSeconds)
		}
		all = append(all, stage{s.Priority, time.Duration(s.ShutdownGracePeriodSeconds) * time.Second})
	}
	slices.SortFunc(all, func(a, b stage) int { return cmp.Compare(a.priority, b.priority) })
	return all, nil
}

func (all stages) total() (sum time.Duration) {
	for _, s := range all {
		sum += s.period
	}
	return sum
}

// scaledTo shortens every stage in proportion, if together they exceed limit.
func (all stages) scaledTo(limit time.Duration) stages {
	total, fitted := all.total(), slices.Clone(all)
	for i := range fitted {
		if total > limit {
			fitted[i].period = time.Duration(float64(fitted[i].period) * float64(limit) / float64(total))
		}
	}
	return fitted
}

// group returns the pods of each stage. Those below the first stage belong to it.
func (all stages) group(pods []*v1.Pod) [][]*v1.Pod {
	groups := make([][]*v1.Pod, len(all))
	for _, pod := range pods {
		i := len(all) - 1
		for i > 0 && all[i].priority > priority(pod) {
			i--
		}
		groups[i] = append(groups[i], pod)
	}
	return groups
}

func priority(pod *v1.Pod) int32 {
	if pod.Spec.Priority != nil {
		return *pod.Spec.Priority
	}
	// A static pod does not pass the API server's admission, which resolves the class to a number.
	return map[string]int32{"system-cluster-critical": systemCriticalPriority, "system-node-critical": systemCriticalPriority + 1000}[pod.Spec.PriorityClassName]
}

// gracePeriod returns a pod's own grace period, capped at available. Every pod gets at least a second to handle SIGTERM.
func gracePeriod(pod *v1.Pod, available time.Duration) time.Duration {
	if own := pod.Spec.TerminationGracePeriodSeconds; own != nil && float64(*own) < available.Seconds() {
		available = time.Duration(*own) * time.Second
	}
	return max(available.Truncate(time.Second), time.Second)
}
