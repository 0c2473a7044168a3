package conformance

import (
	"fmt"
	"regexp"
	"slices"

	"keelson/test/harness/lab"
)

const gibibyte = 1 << 30

// A nodeKind is a group of the node suite's specs, and the node that they need.
type nodeKind struct {
	name         string
	pattern      string
	perNode      int      // specs, which run one after the other; 0 for all of them on one node, side by side
	flags        []string // of the suite
	busy         bool     // if its pods keep a processor busy, and must get on within minutes
	keelsonFlags []string // of the suite, if the agent is Keelson
	disk         int64    // that the specs may fill
	pids         int64    // that the specs may use up
}

// nodeKinds has a spec's kind as the first that matches it.
func nodeKinds() []nodeKind {
	const kubelet = "--kubelet-flags="
	return []nodeKind{
		{name: "disk", pattern: `LocalStorage(Soft)?Eviction`, perNode: 2, disk: 6 * gibibyte, busy: true},
		{name: "fulldisk", pattern: `SystemNodeCriticalPod`, perNode: 1, disk: 12 * gibibyte},
		// These share one node, since several such nodes could use up the host's PIDs.
		{name: "pids", pattern: `PidEviction`, perNode: 100, pids: 12000},
		{name: "busy", pattern: `InodeEviction|ImageGCNoEviction|ImageGCTerminated|ip leak`, perNode: 2, busy: true},
		{name: "long", pattern: `Eviction|ImageGarbageCollect|Probe Stress`, perNode: 2},
		{name: "standalone", pattern: `\[Feature:StandaloneMode\]`, perNode: 12, flags: []string{"--standalone-mode"}},
		{name: "criproxy", pattern: `\[Feature:CriProxy\]`, perNode: 12, flags: []string{"--cri-proxy-enabled"}},
		{name: "lock", pattern: `\[Feature:LockContention\]`, perNode: 1,
			flags: []string{kubelet + "--exit-on-lock-contention --lock-file=/var/run/kubelet.lock"}},
		{name: "credentials", pattern: `\[Feature:KubeletCredentialProviders\]`, perNode: 12,
			flags: []string{kubelet + "--image-credential-provider-config=" + providersFile + " --image-credential-provider-bin-dir=" + workFolder}},
		// It wants a pod failed within a minute if its plugin does not register. By default Keelson lets it wait.
		{name: "lateplugin", pattern: `node reboots if fails admission`, perNode: 1,
			keelsonFlags: []string{kubelet + "--device-plugin-timeout=15s"}},
		{name: "serial", pattern: `\[Serial\]|\[Disruptive\]`, perNode: 20},
		// These wait for up to half an hour, so they must all start at once.
		{name: "waiting", pattern: `^\[sig-node\] Pods should .*back-off|Should fail non-optional`},
		{name: "parallel"},
	}
}

func kindOf(spec string) nodeKind {
	kinds := nodeKinds()
	return kinds[slices.IndexFunc(kinds, func(k nodeKind) bool { return regexp.MustCompile(k.pattern).MatchString(spec) })]
}

// limits hold every node, so that no spec depends on the agent to keep it from exhausting the host.
func (k nodeKind) limits() lab.Limits {
	limits := lab.Limits{Memory: 6 * gibibyte, Disk: max(k.disk, 6*gibibyte), Inodes: 300_000, PIDs: k.pids}
	if k.busy || k.name == "parallel" {
		limits.CPUShare = 8
	}
	return limits
}

// planNodes gives each lane a node of its own. The two lanes of parallel specs come first, and then the longest.
func planNodes(specs []string, jobs int) []track {
	byKind := map[string][]string{}
	for _, spec := range specs {
		name := kindOf(spec).name
		byKind[name] = append(byKind[name], spec)
	}
	var tracks []track
	for _, kind := range nodeKinds() {
		specs := byKind[kind.name]
		if len(specs) == 0 {
			continue
		}
		if kind.perNode == 0 {
			tracks = slices.Insert(tracks, 0, track{{{kind.name, specs, min(jobs, len(specs))}}})
			continue
		}
		for _, l := range deal(kind.name, specs, (len(specs)+kind.perNode-1)/kind.perNode) {
			tracks = append(tracks, track{{l}})
		}
	}
	return tracks
}

// checkRoom refuses a plan whose nodes could fill the host's disk.
func checkRoom(tracks []track, atOnce int, free int64) error {
	need := int64(min(atOnce, len(tracks))) * gibibyte // for images and logs
	for _, t := range tracks {
		need += kindOf(t[0][0].specs[0]).disk
	}
	if need > free {
		return fmt.Errorf("these specs can fill %d GiB, and %d GiB are free: skip those that match LocalStorage|SystemNodeCriticalPod",
			need/gibibyte, free/gibibyte)
	}
	return nil
}
