package differential

import (
	"maps"
	"slices"
	"strings"
	"testing"

	"keelson/test/harness/repo"
)

// A deliberate difference is one that docs/compatibility.md or docs/containers.md explains, under a phrase.
type deliberate struct {
	phrase string
	covers func(d difference, stock facts) bool
}

// deliberates is the whole list for a minor release of stock. Any other difference fails the test.
func deliberates(minor uint) []deliberate {
	return []deliberate{
		{"`ResizeStarted`", func(d difference, _ facts) bool {
			return minor < 35 && d.path == "events[Normal ResizeStarted]" && d.stock == absent
		}},
		{"`FailedToRetrieveImagePullSecret`", func(d difference, stock facts) bool {
			return minor < 37 && d.path == "events[Warning FailedToRetrieveImagePullSecret]" && d.keelson == absent &&
				stock["events[Warning Failed]"] == ""
		}},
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
		{"`status.resources`", listsOtherAmounts},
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

// listsOtherAmounts allows for stock's choosing between the spec's sums and the pod's cgroup by a phase that may be out of date.
func listsOtherAmounts(d difference, stock facts) bool {
	const field, noLimitOnCgroupV1 = "status.resources", "9007199254740988Ki"
	running := stock["status.phase"] == "Running"
	ended := stock["status.phase"] == "Succeeded" || stock["status.phase"] == "Failed"
	amount, isAmount := strings.CutPrefix(d.path, field+".")
	switch {
	case d.path == field && d.stock == absent: // one side lists nothing, and each amount of the other is judged by itself
		return slices.ContainsFunc(slices.Collect(maps.Keys(stock)), func(path string) bool { return strings.HasPrefix(path, field+".") })
	case d.path == field:
		return ended
	case !isAmount:
		return false
	case d.stock == noLimitOnCgroupV1:
		return d.keelson == absent || ended
	case d.stock == absent: // the cgroup has gone, or cannot tell a small CPU request from none
		return ended && amount != "requests.memory" || running && amount == "requests.cpu"
	case d.keelson != absent || !running:
		return false
	// From here on, stock shows a sum that the cgroup of a running pod does not have.
	case amount == "limits.cpu":
		return anyContainerLacks(stock, "cpuQuota")
	case amount == "limits.memory":
		return anyContainerLacks(stock, "memoryLimitInBytes")
	}
	return amount != "requests.cpu" && amount != "requests.memory"
}

func anyContainerLacks(f facts, resource string) bool {
	for path := range f {
		request, found := strings.CutSuffix(path, ".config.metadata.name")
		if found && strings.HasPrefix(request, "create[") && f[request+".config.linux.resources."+resource] == "" {
			return true
		}
	}
	return false
}

func excuse(d difference, stock facts, minor uint) (phrase string, found bool) {
	for _, entry := range deliberates(minor) {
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
	for _, entry := range deliberates(0) {
		if !strings.Contains(text, strings.ToLower(entry.phrase)) {
			t.Errorf("neither docs/compatibility.md nor docs/containers.md says %q", entry.phrase)
		}
	}
}

func TestAMissingAmountOfAPodIsExcusedOnlyWhereStockVaries(t *testing.T) {
	for _, c := range []struct {
		phase, path, stock, keelson string
		excused                     bool
	}{
		{"Running", "", "{}", absent, false},
		{"Running", "", absent, "{}", false},
		{"Running", ".requests.memory", "1Mi", absent, false},
		{"Running", ".limits.cpu", "1", absent, false},
		{"Running", ".limits.cpu", absent, "1", false},
		{"Running", ".limits.memory", "9007199254740988Ki", "1Mi", false},
		{"Pending", ".requests.cpu", absent, "1", false},
		{"Failed", ".limits.memory", "1Mi", absent, false},
		{"Running", ".limits.memory", "1Mi", absent, true},
		{"Running", ".limits.memory", "9007199254740988Ki", absent, true},
		{"Running", ".requests.ephemeral-storage", "1Mi", absent, true},
		{"Succeeded", ".limits.cpu", absent, "1", true},
	} {
		stock := facts{"status.phase": c.phase, "create[c 0].config.metadata.name": "c", "create[c 0].config.linux.resources.cpuQuota": "100000"}
		if _, excused := excuse(difference{"status.resources" + c.path, c.stock, c.keelson}, stock, 37); excused != c.excused {
			t.Errorf("%+v: got %v", c, excused)
		}
	}
}
