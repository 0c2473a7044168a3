package eviction

import (
	"errors"
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
)

// Settings are the eviction fields of a KubeletConfiguration.
type Settings struct {
	Hard, Soft, SoftGracePeriod, MinimumReclaim map[string]string
	// MaxPodGracePeriod caps a pod's grace period after a soft threshold. If negative, there is no cap.
	MaxPodGracePeriod time.Duration
	TransitionPeriod  time.Duration
	// EnforcePods applies the hard memory threshold to the pods' cgroup too, as allocatableMemory.available.
	EnforcePods bool
	// StorageLimits enforces ephemeral-storage limits and emptyDir's sizeLimit.
	StorageLimits bool
}

// An amount is a fixed quantity, or a share of a capacity.
type amount struct {
	fixed int64
	// share is a float32 so that it rounds as the calculation of allocatable does.
	share float32
}

func (a amount) of(capacity int64) int64 { return a.fixed + int64(float64(capacity)*float64(a.share)) }

// A threshold is met while less than its level is available. One without grace is hard.
type threshold struct {
	signal            Signal
	level, minReclaim amount
	grace             time.Duration
}

func (t threshold) hard() bool { return t.grace == 0 }

// target is how much must be available before a reclaim that has begun ends.
func (t threshold) target(obs observation) int64 {
	return t.level.of(obs.capacity) + t.minReclaim.of(obs.capacity)
}

// thresholds returns the enabled thresholds, the hard ones first.
func (s Settings) thresholds() ([]threshold, error) {
	hard, hardErr := parseField("evictionHard", s.Hard, parseLevel)
	soft, softErr := parseField("evictionSoft", s.Soft, parseLevel)
	grace, graceErr := parseField("evictionSoftGracePeriod", s.SoftGracePeriod, parseGrace)
	reclaim, reclaimErr := parseField("evictionMinimumReclaim", s.MinimumReclaim, parseAmount)
	if err := errors.Join(hardErr, softErr, graceErr, reclaimErr); err != nil {
		return nil, err
	}
	var all []threshold
	for _, signal := range signals() {
		if level := hard[signal]; level != (amount{}) {
			all = append(all, threshold{signal, level, reclaim[signal], 0})
			if signal == Memory && s.EnforcePods {
				all = append(all, threshold{AllocatableMemory, level, reclaim[signal], 0})
			}
		}
	}
	for _, signal := range signals() {
		if level := soft[signal]; level != (amount{}) {
			if _, set := grace[signal]; !set {
				return nil, fmt.Errorf("evictionSoftGracePeriod: %s has a soft threshold, and so needs a grace period", signal)
			}
			all = append(all, threshold{signal, level, reclaim[signal], grace[signal]})
		}
	}
	// containerfs cannot have thresholds of its own: see applicable.
	return slices.DeleteFunc(all, func(t threshold) bool { return t.signal == ContainerFS || t.signal == ContainerInodes }), nil
}

func parseField[T any](field string, settings map[string]string, parse func(string) (T, error)) (map[Signal]T, error) {
	values := map[Signal]T{}
	for key, text := range settings {
		value, err := parse(text)
		if !slices.Contains(signals(), Signal(key)) {
			err = fmt.Errorf("unknown signal, want one of %v", signals())
		}
		if err != nil {
			return nil, fmt.Errorf("%s.%s: %w", field, key, err)
		}
		values[Signal(key)] = value
	}
	return values, nil
}

func parseLevel(text string) (amount, error) {
	// Like 0%, 100% turns a threshold off.
	if text == "100%" {
		return amount{}, nil
	}
	return parseAmount(text)
}

func parseAmount(text string) (amount, error) {
	if digits, relative := strings.CutSuffix(text, "%"); relative {
		if percent, err := strconv.ParseFloat(digits, 32); err == nil && percent >= 0 && percent <= 100 {
			return amount{share: float32(percent) / 100}, nil
		}
	} else if quantity, err := resource.ParseQuantity(text); err == nil && quantity.Sign() >= 0 && quantity.AsApproximateFloat64() < math.MaxInt64 {
		return amount{fixed: quantity.Value()}, nil
	}
	return amount{}, fmt.Errorf("%q is neither a quantity such as 100Mi nor a percentage from 0%% to 100%%", text)
}

func parseGrace(text string) (time.Duration, error) {
	grace, err := time.ParseDuration(text)
	if err != nil || grace < 0 {
		return 0, fmt.Errorf("%q is not a duration of zero or more, such as 1m30s", text)
	}
	return grace, nil
}

// applicable returns the thresholds whose signals were read. containerfs takes
// those of imagefs if the two share a disk of their own, and otherwise those of nodefs.
func applicable(configured []threshold, now observations) []threshold {
	inheritedBy := map[Signal]Signal{NodeFS: ContainerFS, NodeInodes: ContainerInodes}
	if obs := now[ContainerFS]; obs.images && !obs.podFiles {
		inheritedBy = map[Signal]Signal{ImageFS: ContainerFS, ImageInodes: ContainerInodes}
	}
	var all []threshold
	for _, t := range configured {
		for _, t.signal = range []Signal{t.signal, inheritedBy[t.signal]} {
			if _, read := now[t.signal]; read {
				all = append(all, t)
			}
		}
	}
	return all
}

type metThreshold struct {
	threshold
	observation
	since time.Time
	// due is set once the grace period has passed.
	due bool
}

// thresholdsMet returns the thresholds that are met, given those that were at the previous observation. One
// that is due stays met until its minimum reclaim is available too.
func thresholdsMet(thresholds []threshold, all observations, before []metThreshold, now time.Time) []metThreshold {
	var met []metThreshold
	for _, t := range thresholds {
		m := metThreshold{threshold: t, observation: all[t.signal], since: now}
		level := t.level.of(m.capacity)
		if earlier, was := findMet(before, t); was {
			if m.since = earlier.since; earlier.due {
				level = t.target(m.observation)
			}
		}
		if m.available < level {
			m.due = now.Sub(m.since) >= t.grace
			met = append(met, m)
		}
	}
	return met
}

func findMet(met []metThreshold, t threshold) (metThreshold, bool) {
	if i := slices.IndexFunc(met, func(m metThreshold) bool { return m.threshold == t }); i >= 0 {
		return met[i], true
	}
	return metThreshold{}, false
}

// timeToCross is how soon a signal could cross a threshold if it fell very fast.
func timeToCross(signal Signal, headroom int64) time.Duration {
	perSecond := map[v1.ResourceName]float64{v1.ResourceMemory: 2 << 30, v1.ResourceEphemeralStorage: 512 << 20, inodes: 20_000, pids: 2_000}[signal.resource()]
	return time.Duration(min(float64(headroom)/perSecond, 3600) * float64(time.Second))
}
