package conformance

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"time"

	"keelson/test/harness/lab"
	"keelson/test/harness/lab/images"
	"keelson/test/harness/lab/programs"
	"keelson/test/harness/repo"
)

// Options say which specs run, and on what.
type Options struct {
	Suite       string // a file in suites, or "all"
	Focus, Skip string // regular expressions that narrow the suite
	Rerun       string // run only the failures in this results folder; "last" is the agent's latest
	Known       bool   // also run the specs in stock-failures.txt
	Agent       lab.Kind
	Mode        string // of the proxy; empty for the lab's own, iptables
	On          string // a running instance to use, in place of new ones
	Jobs        int    // specs at a time in a lane
	Version     string // of Kubernetes
	Runtime     lab.Runtime
	Gates       string // feature gates of new clusters: of the control plane and the kubelet half
	Out         io.Writer
}

// Run runs the specs and prints a report. It fails if a spec fails, or if none ran.
func Run(ctx context.Context, o Options) error {
	if o.Jobs < 1 {
		return fmt.Errorf("jobs is %d: want at least 1", o.Jobs)
	}
	onNodes, program, link := o.Suite == NodeSuite, "e2e.test", "last-"
	if onNodes {
		if o.On != "" || o.Mode != "" {
			return errors.New("the node suite makes its own nodes, and runs no proxy: it takes no instance and no mode")
		}
		program, link = "e2e_node.test", "last-node-"
		o.Version = cmp.Or(o.Version, os.Getenv("KUBERNETES_VERSION"), programs.NewestVersion)
	} else if o.Rerun != "" {
		o.Suite = "all"
	}
	wanted, err := selector(o.Suite, o.Focus, o.Skip)
	if err != nil {
		return err
	}
	clusters := 3
	if o.On != "" {
		c, err := lab.Attach(o.On)
		if err != nil {
			return err
		}
		if len(c.Nodes) == 0 {
			return fmt.Errorf("lab %q has no nodes", o.On)
		}
		clusters, o.Agent, o.Version = 1, c.Nodes[0].Agent().Kind, c.Cache.Version
	}
	if o.Agent != lab.Keelson && o.Agent != lab.Stock {
		return fmt.Errorf("agent %q: want keelson or stock", o.Agent)
	}
	cache, err := lab.Setup(ctx, lab.Options{Version: o.Version, Runtime: o.Runtime}, true)
	if err == nil && onNodes {
		err = cache.InstallNodeSuite(ctx)
	}
	if err != nil {
		return err
	}
	list, err := exec.CommandContext(ctx, cache.Find(program), "--list-tests").Output()
	if err != nil {
		return fmt.Errorf("list the specs: %w", err)
	}
	last := filepath.Join(cache.Dir, "results", link+string(o.Agent))
	specs, skipped, err := o.choose(parseList(string(list)), wanted, last)
	if err != nil {
		return err
	}
	if slices.ContainsFunc(specs, needsDRADriver) {
		if err := images.BuildDRA(ctx, cache); err != nil {
			return err
		}
	}
	if slices.ContainsFunc(specs, needsMockDriver) {
		if err := images.BuildCSI(ctx, cache); err != nil {
			return err
		}
	}
	start := time.Now()
	r := run{Options: o, dir: filepath.Join(cache.Dir, "results", fmt.Sprintf("%s-%s-%d", start.Format("20060102-150405"), o.Agent, os.Getpid()))}
	if err := os.MkdirAll(filepath.Join(r.dir, "specs"), 0o755); err != nil {
		return err
	}
	if r.bridge = slices.ContainsFunc(specs, needsNetworkPolicy); r.bridge && o.Agent != lab.Keelson {
		return errors.New("the specs of NetworkPolicy need Keelson: stock enforces none")
	}
	if o.Agent == lab.Keelson {
		if r.program, err = linkAsKubelet(); err != nil {
			return err
		}
	}
	r.printf("Running %d specs on %s. Results go to %s\n", len(specs), o.Agent, r.dir)
	var results []result
	var runErr error
	if onNodes {
		results, runErr = r.onNodes(ctx, cache, specs)
	} else {
		tracks := plan(specs, o.Jobs, clusters)
		results, runErr = r.all(ctx, tracks, len(tracks), r.track)
	}
	if len(results) == 0 {
		return runErr
	}
	results = append(results, skipped...)
	summary := summarize(results) + fmt.Sprintf("\nTook %s on %s. The report, each spec's output (specs/) and the agents' logs (logs/) are in\n%s\n",
		time.Since(start).Round(time.Second), o.Agent, r.dir)
	r.printf("\n%s", summary)
	_ = os.Remove(last) // there is none before the first run
	return errors.Join(runErr, failure(results),
		os.WriteFile(filepath.Join(r.dir, "summary.txt"), []byte(summary), 0o644),
		os.WriteFile(filepath.Join(r.dir, failuresFile), []byte(strings.Join(names(results, failed), "\n")+"\n"), 0o644),
		os.Symlink(r.dir, last))
}

const failuresFile = "failures.txt"

// choose returns the specs to run, and results for those that stock cannot pass.
func (o Options) choose(all []string, wanted func(string) bool, last string) (specs []string, left []result, err error) {
	if o.Rerun != "" {
		if o.Rerun == "last" {
			o.Rerun = last
		}
		text, err := os.ReadFile(filepath.Join(o.Rerun, failuresFile))
		if err != nil {
			return nil, nil, fmt.Errorf("find the failures to rerun: %w", err)
		}
		failures := entries(string(text))
		all = slices.DeleteFunc(all, func(name string) bool { return !slices.Contains(failures, name) })
	}
	known, err := stockFailures()
	if err != nil {
		return nil, nil, err
	}
	for _, name := range all {
		switch reason := known[name]; {
		case !wanted(name):
		case reason != "" && !o.Known:
			left = append(left, result{name: name, outcome: skipped, message: "stock cannot pass it here: " + reason})
		default:
			specs = append(specs, name)
		}
	}
	if len(specs) == 0 {
		return nil, nil, errors.New("no spec is selected")
	}
	return specs, left, nil
}

// A run is the specs' way through clusters.
type run struct {
	Options
	dir string
	// program is Keelson under the name kubelet, by which some specs find its process. The node suite also has stock's here.
	program string
	// bridge is true if the clusters have the built-in network.
	bridge bool
}

func linkAsKubelet() (string, error) {
	link, err := repo.Path("bin/kubelet")
	if err != nil {
		return "", err
	}
	if err := os.Symlink("keelson", link); !errors.Is(err, os.ErrExist) {
		return link, err
	}
	return link, nil
}

func (r run) printf(format string, args ...any) { _, _ = fmt.Fprintf(r.Out, format, args...) }

// all runs the tracks in order, some at once. It returns a result for every spec, even one whose cluster did not start.
func (r run) all(ctx context.Context, tracks []track, atOnce int, runTrack func(context.Context, track) error) ([]result, error) {
	lanes := slices.Concat(slices.Concat(tracks...)...)
	errs := make([]error, len(tracks))
	done := make(chan struct{})
	go func() {
		defer close(done)
		var running sync.WaitGroup
		slots := make(chan struct{}, atOnce)
		for i, t := range tracks {
			slots <- struct{}{}
			running.Go(func() { errs[i] = runTrack(ctx, t); <-slots })
		}
		running.Wait()
	}()
	for start, waiting := time.Now(), true; waiting; {
		select {
		case <-time.After(time.Minute):
			r.printf("%s: %s\n", time.Since(start).Round(time.Minute), r.progress(lanes))
		case <-done:
			waiting = false
		}
	}
	var results []result
	for _, l := range lanes {
		some, err := collect(r.dir, l)
		results, errs = append(results, some...), append(errs, err)
	}
	return results, errors.Join(errs...)
}

// progress counts the marks that ginkgo prints as specs end.
func (r run) progress(lanes []lane) string {
	var parts []string
	for _, l := range lanes {
		log, _ := os.ReadFile(filepath.Join(r.dir, l.name+".log")) // absent until the lane starts
		part := fmt.Sprintf("%s %d/%d", l.name, strings.Count(string(log), "•"), len(l.specs))
		if failures := strings.Count(string(log), "• [FAILED]"); failures > 0 {
			part += fmt.Sprintf(" (%d failed)", failures)
		}
		parts = append(parts, part)
	}
	return strings.Join(parts, ", ")
}

func (r run) nodes(lane string) []lab.Agent {
	agent := lab.Agent{Kind: r.Agent, Program: r.program}
	if r.Mode != "" {
		agent.ProxyConfig = fmt.Sprintf("mode: %q", r.Mode)
	}
	if r.Gates != "" {
		agent.Flags = []string{"--feature-gates=" + r.Gates}
	}
	if lane != zonesLane {
		return []lab.Agent{agent, agent}
	}
	var nodes []lab.Agent
	for _, zone := range []string{"a", "b", "c"} {
		zoned := agent
		zoned.Flags = append(slices.Clip(agent.Flags), "--node-labels=topology.kubernetes.io/zone="+zone)
		nodes = append(nodes, zoned, zoned)
	}
	return nodes
}

func (r run) track(ctx context.Context, t track) (err error) {
	var c *lab.Cluster
	name := t[0][0].name
	if r.On != "" {
		c, err = lab.Attach(r.On)
	} else {
		c, err = lab.Up(ctx, lab.Options{
			Name: fmt.Sprintf("e2e%d-%s", os.Getpid(), name), Nodes: r.nodes(name),
			DNS: true, Bridge: r.bridge, Version: r.Version, Runtime: r.Runtime, Gates: r.Gates, Progress: r.Out, KeepLogs: filepath.Join(r.dir, "logs", name),
		})
	}
	if err != nil {
		return err
	}
	for _, stage := range t {
		var running sync.WaitGroup
		errs := make([]error, len(stage))
		for i, l := range stage {
			running.Go(func() { errs[i] = r.ginkgo(ctx, c, l) })
		}
		running.Wait()
		err = errors.Join(err, errors.Join(errs...))
	}
	for _, node := range c.Nodes {
		if node.Agent().Kind != lab.None && len(node.PIDs()) == 0 {
			err = errors.Join(err, fmt.Errorf("the agent on %s of lab %s exited during the run", node.Name, c.Name))
		}
	}
	if r.On != "" {
		return errors.Join(err, c.SaveLogs(filepath.Join(r.dir, "logs", name)))
	}
	return errors.Join(err, c.Down())
}

func (r run) ginkgo(ctx context.Context, c *lab.Cluster, l lane) error {
	return r.runLane(c.Hub.Command(ctx, append(r.ginkgoCommand(l, l.name),
		c.Cache.Find("e2e.test"), "--", "--kubeconfig", c.AdminKubeconfig(), "--provider=skeleton", "--disable-log-dump",
		fmt.Sprint("--num-nodes=", len(c.Nodes)))...), l)
}

// ginkgoCommand lacks only the suite's program and its flags.
func (r run) ginkgoCommand(l lane, report string) []string {
	return append([]string{"ginkgo", "--no-color", "--silence-skips", "--timeout=3h", "--grace-period=10s", fmt.Sprint("--procs=", l.procs),
		"--output-dir", r.dir, "--json-report", report + ".json"}, l.focusFlags()...)
}

// runLane runs ginkgo, and adds what it prints to the lane's log.
func (r run) runLane(cmd *exec.Cmd, l lane) error {
	log, err := os.OpenFile(filepath.Join(r.dir, l.name+".log"), os.O_CREATE|os.O_WRONLY|os.O_APPEND, 0o644)
	if err != nil {
		return err
	}
	defer func() { _ = log.Close() }()
	cmd.Dir, cmd.Stdout, cmd.Stderr = r.dir, log, log
	// Once interrupted, ginkgo still writes its report.
	cmd.Cancel = func() error { return syscall.Kill(-cmd.Process.Pid, syscall.SIGINT) }
	cmd.WaitDelay = time.Minute
	if err := cmd.Run(); err != nil {
		return fmt.Errorf("the %s lane: %w", l.name, err)
	}
	return nil
}
