package staticpod

import (
	"fmt"
	"log/slog"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
)

// A manifest is a pod that is named for the node, defaulted and valid, and has no UID yet.
type manifest struct {
	Pod    *v1.Pod `json:"pod"`
	Digest string  `json:"digest"`
}

func (m manifest) key() types.NamespacedName { return keyOf(m.Pod) }

func keyOf(pod *v1.Pod) types.NamespacedName {
	return types.NamespacedName{Namespace: pod.Namespace, Name: pod.Name}
}

// A reading is one look at one file or URL.
type reading struct {
	source, origin string
	manifests      []manifest
	warnings       []string
	err            error
	// changed is when the file was last written or replaced, if that is known.
	changed time.Time
	// unsettled means that the file is being written, or may be about to come back.
	unsettled bool
}

func (r reading) usable() bool { return r.err == nil && !r.unsettled }

// An entry is a manifest in force.
type entry struct {
	manifest
	Origin string `json:"origin"`
}

type problem struct {
	level                   slog.Level
	summary, origin, detail string
}

// merge decides which manifests are in force. An origin that cannot be read goes
// on giving what it gave before; held names those pods if it is broken. When two
// origins give the same pod, the one that had it keeps it, or else the first.
func merge(before []entry, readings []reading) (after []entry, held sets.Set[types.NamespacedName], problems []problem) {
	owner, gave := map[types.NamespacedName]string{}, map[string][]manifest{}
	for _, e := range before {
		owner[e.key()] = e.Origin
		gave[e.Origin] = append(gave[e.Origin], e.manifest)
	}
	held = sets.New[types.NamespacedName]()
	unsettled := sets.New[string]()
	var offers []entry
	for _, r := range readings {
		manifests := r.manifests
		if !r.usable() {
			manifests = gave[r.origin]
		}
		for _, m := range manifests {
			offers = append(offers, entry{m, r.origin})
			if r.err != nil {
				held.Insert(m.key())
			}
		}
		if r.unsettled {
			unsettled.Insert(r.origin)
		}
		problems = append(problems, r.problems(len(manifests) > 0)...)
	}
	winner := map[types.NamespacedName]string{}
	for _, offer := range offers {
		if winner[offer.key()] == "" || owner[offer.key()] == offer.Origin {
			winner[offer.key()] = offer.Origin
		}
	}
	for _, offer := range offers {
		if won := winner[offer.key()]; won == offer.Origin {
			after = append(after, offer)
		} else if !unsettled.Has(won) {
			problems = append(problems, problem{slog.LevelWarn, "Ignoring a second manifest for a static pod", offer.Origin,
				fmt.Sprintf("pod %s comes from %s", offer.key(), won)})
		}
	}
	return after, held, problems
}

func (r reading) problems(hasLastGood bool) []problem {
	var all []problem
	for _, warning := range r.warnings {
		all = append(all, problem{slog.LevelWarn, "Ignoring part of a static pod manifest", r.origin, warning})
	}
	if r.err != nil {
		summary := "Cannot use a static pod manifest"
		if hasLastGood {
			summary += "; its last good version stays in force"
		}
		all = append(all, problem{slog.LevelError, summary, r.origin, r.err.Error()})
	}
	return all
}
