package main

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/test/harness/labtest"
)

// How far above its starting level an agent may end. The heap holds bounded caches, of events above all.
const (
	goroutineSlack  = 5
	descriptorSlack = 3
	heapSlack       = 2 << 20
	residentSlack   = 12 << 20
)

// lingering is longer than the agent keeps a watch for a pod that has gone.
const lingering = 35 * time.Second

// listLeftovers prints all that a pod or a Service may leave on a node, a line for each.
const listLeftovers = `
findmnt -rno TARGET | sed 's/^/mount /'
find /sys/fs/cgroup -type d -path '*kubepods*' | sed 's/^/cgroup /'
ls /var/lib/cni/networks/lab | sed 's/^/address /'
ls /sys/class/net | sed 's/^/link /'
find /var/lib/kubelet/pods /var/log/pods /var/log/containers -mindepth 1 -maxdepth 1 | sed 's/^/folder /'
iptables-save | grep '^[-:]' | sed 's/ \[.*//; s/^/rule /'
`

// listTable does the same for nftables, whose sets are printed in no fixed order.
const listTable = `
nft list table inet keelson >/run/chaos-table
grep -Eo 'chain [^ ]+|([0-9]+\.){3}[0-9]+' /run/chaos-table | sed 's/^/rule /'
`

func (n *node) leftovers(ctx context.Context) ([]string, error) {
	script := listLeftovers
	if n.mode == "nftables" {
		script += listTable
	}
	out, err := n.sh(ctx, script)
	leftovers := labtest.Lines(out)
	err = errors.Join(err, n.withRuntime(func(runtime rt.RuntimeServiceClient) error {
		sandboxes, noSandboxes := runtime.ListPodSandbox(ctx, &rt.ListPodSandboxRequest{})
		for _, s := range sandboxes.GetItems() {
			leftovers = append(leftovers, fmt.Sprint("sandbox ", s.GetId(), " of ", s.GetMetadata().GetName(), " ", s.GetState()))
		}
		containers, noContainers := runtime.ListContainers(ctx, &rt.ListContainersRequest{})
		for _, c := range containers.GetContainers() {
			leftovers = append(leftovers, fmt.Sprint("container ", c.GetId(), " of ", c.GetLabels()["io.kubernetes.pod.name"], " ", c.GetState()))
		}
		return errors.Join(noSandboxes, noContainers)
	}))
	return leftovers, err
}

// A level is what an agent's process holds.
type level struct{ goroutines, descriptors, heap, resident float64 }

func (l level) String() string {
	return fmt.Sprintf("%.0f goroutines, %.0f descriptors, %.1f MiB of live heap, %.1f MiB resident", l.goroutines, l.descriptors, l.heap/(1<<20), l.resident/(1<<20))
}

func (l level) backAt(start level) bool {
	return l.goroutines <= start.goroutines+goroutineSlack && l.descriptors <= start.descriptors+descriptorSlack &&
		l.heap <= start.heap+heapSlack && l.resident <= start.resident+residentSlack
}

func (r *run) level(ctx context.Context, n *node) (l level, err error) {
	get := r.cluster.Client.RESTClient().Get
	path := "/api/v1/nodes/" + n.Name + "/proxy"
	for range 2 { // pools give up their contents at the second collection
		if _, err := get().AbsPath(path, "debug/pprof/heap").Param("gc", "1").DoRaw(ctx); err != nil {
			return l, fmt.Errorf("collect garbage on %s: %w", n.Name, err)
		}
	}
	page, err := get().AbsPath(path, "metrics").SetHeader("Accept", "text/plain").DoRaw(ctx)
	if err != nil {
		return l, fmt.Errorf("read the metrics of %s: %w", n.Name, err)
	}
	for name, value := range map[string]*float64{
		"go_goroutines": &l.goroutines, "process_open_fds": &l.descriptors,
		"go_memstats_heap_alloc_bytes": &l.heap, "process_resident_memory_bytes": &l.resident,
	} {
		_, rest, _ := strings.Cut(string(page), "\n"+name+" ")
		text, _, _ := strings.Cut(rest, "\n")
		if *value, err = strconv.ParseFloat(text, 64); err != nil {
			return l, fmt.Errorf("read %s of %s: %w", name, n.Name, err)
		}
	}
	return l, nil
}

// measureStart notes what a node holds with its steady pods alone.
func (r *run) measureStart(ctx context.Context, n *node) error {
	if err := labtest.Sleep(ctx, lingering); err != nil {
		return err
	}
	err := eventually(ctx, "the first pods to leave "+n.Name, func() (err error) {
		n.startThings, err = n.leftovers(ctx)
		i := slices.IndexFunc(n.startThings, func(thing string) bool { return strings.Contains(thing, "churn-") })
		if i >= 0 {
			return fmt.Errorf("it has %s", n.startThings[i])
		}
		return err
	})
	if err != nil {
		return err
	}
	for _, kind := range []string{"mount", "cgroup", "address", "link", "folder", "rule", "sandbox", "container"} {
		if !slices.ContainsFunc(n.startThings, func(thing string) bool { return strings.HasPrefix(thing, kind+" ") }) {
			return fmt.Errorf("no %s is found on %s, so a leak of one would not be", kind, n.Name)
		}
	}
	rules, err := n.rules(ctx)
	n.startJumps = jumps(rules)
	if err := errors.Join(err, checkRules(rules, ""), labtest.Want(len(n.startJumps) > 0, "no jump is found on %s, so a second one would not be", n.Name)); err != nil {
		return err
	}
	n.startLevel, err = r.level(ctx, n)
	r.say("%s starts with %s", n.Name, n.startLevel)
	return err
}

// checkEnd records all that is wrong with a node once the churn has ended.
func (r *run) checkEnd(ctx context.Context, n *node) error {
	r.results.problem(r.checkRuns(ctx, n))
	var last level
	var leaks, excess error
	r.results.problem(eventually(ctx, n.Name+" to be as it was at the start", func() error {
		leftovers, err := n.leftovers(ctx)
		if err != nil {
			return err
		}
		leaked := slices.DeleteFunc(leftovers, func(thing string) bool { return slices.Contains(n.startThings, thing) })
		leaks = labtest.Want(len(leaked) == 0, "%d things leaked:\n  %s", len(leaked), strings.Join(leaked, "\n  "))
		rules, err := n.rules(ctx)
		leaks = errors.Join(leaks, err, labtest.Want(maps.Equal(jumps(rules), n.startJumps), "it has the jumps %v, and began with %v", jumps(rules), n.startJumps))
		if last, err = r.level(ctx, n); err != nil {
			return err
		}
		excess = labtest.Want(last.backAt(n.startLevel), "the agent holds %s, and began with %s", last, n.startLevel)
		if leaks == nil && excess == nil {
			return nil
		}
		return errors.Join(leaks, excess, labtest.Sleep(ctx, 5*time.Second))
	}))
	r.say("%s ends with %s", n.Name, last)
	return ctx.Err()
}

// checkRuns reads the containers' own record of their runs, and containerd's.
func (r *run) checkRuns(ctx context.Context, n *node) error {
	journal, err := n.ReadFile(ctx, journalDir+"/runs")
	log, unread := os.ReadFile(n.LogFile("containerd"))
	if err := errors.Join(err, unread); err != nil {
		return err
	}
	for _, line := range labtest.Lines(journal) {
		n.tally.runs[line]++
	}
	histories := n.histories(string(log))
	n.tally.checkRepeats(&r.results, histories)
	for _, before := range n.steady {
		r.results.problem(labtest.Want(n.tally.runs[before.Name+" app"] > 0, "the journal of %s lacks pod %s", n.Name, before.Name))
		h := histories[before.Name+" app"]
		r.results.problem(labtest.Want(h != nil && h.sound > 0, "containerd's log on %s shows no start of pod %s", n.Name, before.Name))
		after, err := r.pods().Get(ctx, before.Name, metav1.GetOptions{})
		if err != nil {
			return err
		}
		was, is := labtest.StatusOf(before, "app"), labtest.StatusOf(after, "app")
		r.results.problem(labtest.Want(labtest.IsReady(after) && is.ContainerID == was.ContainerID && is.RestartCount == 0,
			"pod %s did not last: %s", after.Name, after.Status.String()))
	}
	return nil
}
