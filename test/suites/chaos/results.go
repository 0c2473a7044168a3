package main

import (
	"context"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"time"
)

// What is counted, beside each kind of fault.
const (
	killed   = "kills of Keelson"
	churned  = "pods and Jobs churned"
	answered = "requests answered"
	failed   = "requests failed"
	excused  = "requests failed between a flush of their node's rules and the repair (excused)"
	problems = "problems"
)

// What containerd's log may excuse.
const (
	repeats       = "repeated runs"
	shownRestarts = "restarts in a status"
	failedJobPods = "failed pods of Jobs"
	excusedByLog  = " that containerd's log shows to be its own doing (excused, and listed above)"
)

// shownAlike limits the problems that are printed with the same beginning, so that a frequent one hides no other.
const shownAlike = 5

// results hold the counts and the problems of a run. A problem fails the run, but does not end it.
type results struct {
	mu         sync.Mutex
	counts     map[string]int
	problems   []string
	alike      map[string]int
	longestGap time.Duration
}

func (b *results) count(what string, n int) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.counts == nil {
		b.counts = map[string]int{failed: 0, excused: 0, problems: 0}
		for _, kind := range []string{repeats, shownRestarts, failedJobPods} {
			b.counts[kind+excusedByLog] = 0
		}
	}
	b.counts[what] += n
}

func (b *results) total(what string) int {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.counts[what]
}

// problem records err, if there is one.
func (b *results) problem(err error) {
	if err == nil {
		return
	}
	b.count(problems, 1)
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.alike == nil {
		b.alike = map[string]int{}
	}
	kind := fmt.Sprintf("%.40s", regexp.MustCompile(`\d`).ReplaceAllString(err.Error(), ""))
	if b.alike[kind]++; b.alike[kind] <= shownAlike {
		line := fmt.Sprintf("%s PROBLEM: %v", time.Now().Format("15:04:05.000"), err)
		b.problems = append(b.problems, line)
		fmt.Println(line)
	}
}

// repairLimit bounds the time for which a flush excuses requests. Kills of the agent may fall into it.
const repairLimit = 30 * time.Second

func (b *results) gap(length time.Duration) {
	if length > repairLimit {
		b.problem(fmt.Errorf("flushed rules took %s to work again", length))
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	b.longestGap = max(b.longestGap, length)
}

func (b *results) failure() error {
	b.mu.Lock()
	defer b.mu.Unlock()
	if len(b.problems) == 0 {
		return nil
	}
	return fmt.Errorf("%d problems, which begin:\n%s", b.counts[problems], strings.Join(b.problems, "\n"))
}

func (r *run) report() {
	b := &r.results
	b.mu.Lock()
	defer b.mu.Unlock()
	fmt.Println()
	for _, what := range slices.Sorted(maps.Keys(b.counts)) {
		fmt.Printf("%8d  %s\n", b.counts[what], what)
	}
	fmt.Printf("%8s  the longest time from a flush to the next answer\n\n", b.longestGap.Round(100*time.Millisecond))
}

// saveObjects keeps what the API knows of a run that failed.
func (r *run) saveObjects(dir string) error {
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	text, err := r.cluster.Kubectl(ctx, "get", "nodes,pods,endpointslices,events", "--output=yaml")
	if err != nil {
		return err
	}
	return os.WriteFile(filepath.Join(dir, "objects.yaml"), []byte(text), 0o644)
}
