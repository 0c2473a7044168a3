// Planted shows that the simulation of pod workers can fail. It plants bugs in the
// product's source, one at a time and through an overlay, and expects each to break
// the invariant that it is meant to.
package main

import (
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
)

// A bug replaces one piece of a file.
type bug struct {
	what, invariant    string
	file, right, wrong string
}

func bugs() []bug {
	return []bug{{
		"a new image starts before the old one has stopped", "one instance", "agent/pod/plan/start.go",
		"if instance.Alive() {",
		"if instance.Alive() && instance.Hash == spec.Hash(c) {",
	}, {
		"init containers do not run again in a new sandbox", "start order", "agent/pod/plan/start.go",
		"succeeded := p.ranIn(sandbox, c.Name) && instance.Exited()",
		"succeeded := instance.Exited()",
	}, {
		"restarts are counted from the instances that are kept", "restart counts", "agent/pod/status/containers.go",
		"instance.ImageRef, instance.RestartCount",
		"instance.ImageRef, int32(len(instances)-1)",
	}, {
		"a pod is reported as ended while it is stopping", "final phases", "agent/pod/status/status.go",
		"if termination != nil && (",
		"if termination != nil && (true || ",
	}, {
		"a forced deletion does not wait for the containers", "held while running", "agent/pod/plan/terminate.go",
		"!stopped || p.busy(",
		"!stopped && !p.Gone || p.busy(",
	}, {
		"a status is only ever written for the version that was read", "status arrives", "agent/pod/publisher/publisher.go",
		"case contended:",
		"case false:",
	}, {
		"another writer's condition is dropped", "other writers", "agent/pod/publisher/merge.go",
		"append(theirs, mine...)",
		"append(theirs[:0], mine...)",
	}, {
		"a container stays ready until it has exited", "not ready when stopped", "agent/pod/status/containers.go",
		" && (local.KillOrder == nil || local.KillOrder.KeepReady)",
		"",
	}, {
		"a container that is listed as created is taken never to have run", "at most once", "agent/pod/recover.go",
		"return err == nil &&",
		"return true || err == nil &&",
	}, {
		"a start that fails is taken never to have run", "at most once", "agent/pod/plan/instances.go",
		"if s.RunsAtMostOnce(c.Name) && mayHaveRun(c) {",
		"if false {",
	}, {
		"a container that is found created starts on whatever is left", "files present", "agent/pod/actions/start.go",
		"} else if err = a.Config.restoreFiles(ctx, r, existing); err != nil {",
		"} else if false {",
	}, {
		"a postStart hook that a crash cuts short is forgotten", "start order", "agent/pod/recover.go",
		"dir.PendingPostStart(c.Name)",
		`""`,
	}, {
		"a removed cgroup goes unnoticed", "held while running", "agent/pod/actions/run_sandbox.go",
		"if a.Cgroups.Lost(r.Pod) {",
		"if false {",
	}, {
		"each key is read from the newest version of its object", "exact values", "cri/spec/env.go",
		"e.read[from] = data",
		"",
	}, {
		"a variable is empty while the Node has no address", "exact values", "cri/spec/env.go",
		`value == "" && (path ==`,
		`false && (path ==`,
	}, {
		"the container that restarts all is removed before the others", "restart of all", "agent/pod/plan/restart_all.go",
		"if others || p.busy(Start) {",
		"if _ = others; p.busy(Start) {",
	}}
}

func main() {
	root := flag.String("C", "..", "the root of the repository")
	histories := flag.Int("histories", 5000, "how many histories a bug may go unnoticed for")
	flag.Parse()
	if err := run(*root, *histories); err != nil {
		fmt.Fprintln(os.Stderr, "planted:", err)
		os.Exit(1)
	}
}

func run(root string, histories int) error {
	root, err := filepath.Abs(root)
	if err != nil {
		return err
	}
	dir, err := os.MkdirTemp("", "planted")
	if err != nil {
		return err
	}
	defer func() { _ = os.RemoveAll(dir) }()

	var missed []error
	last := 0
	for _, b := range bugs() {
		seed, err := b.detect(root, dir, histories)
		if err != nil {
			missed = append(missed, fmt.Errorf("%s: %w", b.what, err))
			continue
		}
		last = max(last, seed)
		fmt.Printf("caught by seed %d, as %q: %s\n", seed, b.invariant, b.what)
	}
	if len(missed) > 0 {
		return errors.Join(missed...)
	}
	if output, err := simulate(root, last); err != nil {
		return fmt.Errorf("the simulation fails with no bug planted: %w\n%s", err, output)
	}
	fmt.Printf("with no bug planted, seeds 1 to %d pass\n", last)
	return nil
}

// detect returns the seed of the history that catches a bug.
func (b bug) detect(root, dir string, histories int) (int, error) {
	overlay, err := b.plant(root, dir)
	if err != nil {
		return 0, err
	}
	output, err := simulate(root, histories, "-overlay="+overlay)
	switch found := regexp.MustCompile(`seed (\d+): invariant "([^"]+)".*`).FindStringSubmatch(output); {
	case err == nil:
		return 0, fmt.Errorf("not caught in %d histories", histories)
	case found == nil:
		return 0, fmt.Errorf("the simulation gave no verdict: %w\n%s", err, output)
	case found[2] != b.invariant:
		return 0, fmt.Errorf("want %q broken, got %s", b.invariant, found[0])
	default:
		return strconv.Atoi(found[1])
	}
}

// plant writes the changed file into dir, and returns the overlay that puts it in place.
func (b bug) plant(root, dir string) (string, error) {
	original, changed, overlay := filepath.Join(root, b.file), filepath.Join(dir, "changed.go"), filepath.Join(dir, "overlay.json")
	source, err := os.ReadFile(original)
	if err != nil {
		return "", err
	}
	if n := strings.Count(string(source), b.right); n != 1 {
		return "", fmt.Errorf("no longer applies: %s has %q %d times, want once", b.file, b.right, n)
	}
	mapping, err := json.Marshal(map[string]map[string]string{"Replace": {original: changed}})
	return overlay, errors.Join(err,
		os.WriteFile(changed, []byte(strings.Replace(string(source), b.right, b.wrong, 1)), 0o600),
		os.WriteFile(overlay, mapping, 0o600))
}

func simulate(root string, histories int, buildFlags ...string) (string, error) {
	args := append([]string{"-C", root, "test", "-vet=off", "-count=1", "-run=^TestSimulation$"}, buildFlags...)
	output, err := exec.Command("go", append(args, "./agent/pod", "-histories", strconv.Itoa(histories))...).CombinedOutput()
	return string(output), err
}
