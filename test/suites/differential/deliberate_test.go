package differential

import (
	"strings"
	"testing"

	"keelson/test/harness/repo"
)

// A deliberate difference is one that docs/compatibility.md or docs/containers.md explains, under a phrase.
type deliberate struct {
	phrase string
	covers func(d difference, stock facts) bool
}

// deliberates is the whole list. Any other difference fails the test.
func deliberates() []deliberate {
	return []deliberate{
		{"waiting message", func(d difference, _ facts) bool {
			return strings.HasSuffix(d.path, ".waiting.message") && d.stock == absent
		}},
		{"SlowStep", func(d difference, _ facts) bool {
			return d.path == "events[Warning SlowStep]" && d.stock == absent
		}},
		{"PullProgress", func(d difference, _ facts) bool {
			return d.path == "events[Normal PullProgress]" && d.stock == absent
		}},
		{"worded differently", func(d difference, _ facts) bool {
			own := strings.HasPrefix(d.path, "status.") && strings.HasSuffix(d.path, ".message") && !strings.Contains(d.path, ".terminated.")
			return own && d.stock != absent && d.keelson != absent
		}},
		{"1970", func(d difference, _ facts) bool { // the start time of a container that failed to start
			return strings.HasSuffix(d.path, ".terminated.startedAt") && d.stock == "1970-01-01T00:00:00Z" && d.keelson == absent
		}},
		{"PodSandboxNotReady", func(d difference, _ facts) bool { // older releases give no reason
			field, found := strings.CutPrefix(d.path, "status.conditions[PodReadyToStartContainers].")
			return found && (field == "reason" || field == "message") && d.stock == absent
		}},
		{"`status.resources`", func(d difference, _ facts) bool {
			// Which amounts stock lists depends on the phase that it last read back. Those that both list must agree.
			const noLimitOnCgroupV1 = "9007199254740988Ki"
			return strings.HasPrefix(d.path, "status.resources") && (d.stock == absent || d.keelson == absent || d.stock == noLimitOnCgroupV1)
		}},
		{"the real exit", func(d difference, stock facts) bool {
			container, _, found := strings.Cut(d.path, ".lastState.terminated.")
			return found && stock[container+".lastState.terminated.reason"] == "RestartingAllContainers" && d.keelson != absent ||
				found && strings.HasSuffix(d.path, ".message") && strings.Contains(d.stock, "RestartAllContainers")
		}},
		{"pulled ahead", func(d difference, stock facts) bool {
			return d.path == "events[Normal Pulled]" && d.stock == absent && stock["status.phase"] == "Pending"
		}},
	}
}

func excuse(d difference, stock facts) (phrase string, found bool) {
	for _, entry := range deliberates() {
		if entry.covers(d, stock) {
			return entry.phrase, true
		}
	}
	return "", false
}

func TestDeliberateDifferencesAreDocumented(t *testing.T) {
	page, err := repo.ReadFile("docs/compatibility.md")
	must(t, err)
	more, err := repo.ReadFile("docs/containers.md")
	must(t, err)
	text := strings.ToLower(strings.Join(strings.Fields(string(page)+string(more)), " "))
	for _, entry := range deliberates() {
		if !strings.Contains(text, strings.ToLower(entry.phrase)) {
			t.Errorf("neither docs/compatibility.md nor docs/containers.md says %q", entry.phrase)
		}
	}
}
