package staticpod

import (
	"fmt"
	"log/slog"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"

	"keelson/internal/podspec"
)

// A manifest is a pod that has the node's name as a suffix, is defaulted and valid, and has no UID yet.
type manifest struct {
	Pod    *v1.Pod `json:"pod"`
	Digest string  `json:"digest"`
}

func (m manifest) key() types.NamespacedName { return podspec.Name(m.Pod) }

// A readResult is the result of reading one file or URL once.
type readResult struct {
	// source is podspec.SourceFile or podspec.SourceHTTP, and origin is the path or the URL.
	source, origin string
	manifests      []manifest
	warnings       []string
	err            error
	// changed is when the file was last written or replaced, if that is known.
	changed time.Time
	// unsettled means that the file is being written, or has been missing for less than removalDelay.
	unsettled bool
}

func (r readResult) usable() bool { return r.err == nil && !r.unsettled }

// An entry is a manifest that is in effect, and the file or URL that it came from.
type entry struct {
	manifest
	Origin string `json:"origin"`
}

// A problem is a log line about a manifest.
type problem struct {
	level                   slog.Level
	summary, origin, detail string
}

// merge decides which manifests are in effect. An origin that cannot be read keeps its previous manifests, and if that
// is because of an error, held names those pods. When two origins define the same pod, the one that defined it before
// wins, or else the first.
func merge(before []entry, results []readResult) (after []entry, held sets.Set[types.NamespacedName], problems []problem) {
	owner, previous := map[types.NamespacedName]string{}, map[string][]manifest{}
	for _, e := range before {
		owner[e.key()] = e.Origin
		previous[e.Origin] = append(previous[e.Origin], e.manifest)
	}
	held = sets.New[types.NamespacedName]()
	unsettled := sets.New[string]()
	var candidates []entry
	for _, r := range results {
		manifests := r.manifests
		if !r.usable() {
			manifests = previous[r.origin]
		}
		for _, m := range manifests {
			candidates = append(candidates, entry{m, r.origin})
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
	for _, candidate := range candidates {
		if winner[candidate.key()] == "" || owner[candidate.key()] == candidate.Origin {
			winner[candidate.key()] = candidate.Origin
		}
	}
	for _, candidate := range candidates {
		if won := winner[candidate.key()]; won == candidate.Origin {
			after = append(after, candidate)
		} else if !unsettled.Has(won) {
			problems = append(problems, problem{slog.LevelWarn, "Ignoring a second manifest for a static pod", candidate.Origin,
				fmt.Sprintf("pod %s comes from %s", candidate.key(), won)})
		}
	}
	return after, held, problems
}

func (r readResult) problems(hasLastGood bool) []problem {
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
