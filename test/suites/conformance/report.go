package conformance

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"hash/crc32"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"time"
)

type outcome int

const (
	passed outcome = iota
	failed
	skipped
)

type result struct {
	name    string
	outcome outcome
	message string
	file    string // in the results folder
	output  string
}

// specReport is the part of ginkgo's JSON report that matters here.
type specReport struct {
	ContainerHierarchyTexts    []string
	LeafNodeText, LeafNodeType string
	State                      string
	RunTime                    time.Duration
	CapturedGinkgoWriterOutput string
	CapturedStdOutErr          string
	Failure                    struct {
		Message  string
		Location struct {
			FileName   string
			LineNumber int
		}
	}
}

func (s specReport) name() string {
	texts := slices.DeleteFunc(append(slices.Clone(s.ContainerHierarchyTexts), s.LeafNodeText), func(text string) bool { return text == "" })
	return strings.Join(texts, " ")
}

// reached is false for a spec that was out of focus, that came after the end of the run, or that ginkgo
// passed over because of a failure in its ordered container.
func (s specReport) reached() bool {
	return s.State != "skipped" || !slices.Contains([]string{
		"", "Spec skipped because an earlier spec in an ordered container failed", "Spec skipped because a BeforeAll node failed",
	}, s.Failure.Message)
}

// readReports returns what ginkgo reported of a lane, in one run or in several.
func readReports(dir string, l lane) ([]specReport, error) {
	paths, err := fs.Glob(os.DirFS(dir), l.name+"-*.json")
	var reports []specReport
	for _, path := range append(paths, l.name+".json") {
		var suites []struct{ SpecReports []specReport }
		if text, readErr := os.ReadFile(filepath.Join(dir, path)); !errors.Is(readErr, fs.ErrNotExist) { // or its specs show as not run
			err = errors.Join(err, cmp.Or(readErr, json.Unmarshal(text, &suites)))
		}
		for _, suite := range suites {
			reports = append(reports, suite.SpecReports...)
		}
	}
	return reports, err
}

// unreached returns the lane's specs that have yet to run.
func unreached(l lane, reports []specReport) []string {
	done := map[string]bool{}
	for _, report := range reports {
		if report.reached() {
			done[report.name()] = true
		}
	}
	return slices.DeleteFunc(slices.Clone(l.specs), func(name string) bool { return done[name] })
}

// collect reads a lane's report, and writes each spec's output to a file of its own.
func collect(dir string, l lane) ([]result, error) {
	reports, err := readReports(dir, l)
	results := resultsOf(l, reports)
	for _, r := range results {
		if r.output != "" {
			err = errors.Join(err, os.WriteFile(filepath.Join(dir, r.file), []byte(r.output), 0o644))
		}
	}
	return results, err
}

// resultsOf gives each of the lane's specs a result. One that never ran has failed, unless it skipped itself,
// which a [Conformance] spec may not do.
func resultsOf(l lane, reports []specReport) []result {
	byName := map[string][]specReport{} // upstream gives a few specs the same name
	for _, report := range reports {
		byName[report.name()] = append(byName[report.name()], report)
	}
	var results []result
	for _, name := range l.specs {
		ran := slices.DeleteFunc(byName[name], func(s specReport) bool { return !s.reached() })
		if len(ran) == 0 {
			results = append(results, result{name: name, outcome: failed, message: "it did not run", file: l.name + ".log"})
		}
		for i, s := range ran {
			r := result{name: name, outcome: failed, message: s.Failure.Message}
			switch {
			case s.State == "passed":
				r.outcome = passed
			case s.State == "skipped" && !isConformance(name):
				r.outcome = skipped
			}
			slug := strings.Trim(regexp.MustCompile(`\W+`).ReplaceAllString(name, "-"), "-")
			r.file = fmt.Sprintf("specs/%s-%.100s-%08x.txt", s.State, slug, crc32.ChecksumIEEE(fmt.Append(nil, name, i)))
			r.output = fmt.Sprintf("%s\n%s after %s\n", name, s.State, s.RunTime.Round(time.Millisecond))
			if r.message != "" {
				r.output += fmt.Sprintf("%s:%d\n%s\n", s.Failure.Location.FileName, s.Failure.Location.LineNumber, r.message)
			}
			r.output += "\n" + s.CapturedGinkgoWriterOutput + s.CapturedStdOutErr
			results = append(results, r)
		}
	}
	return results
}

func names(results []result, o outcome) []string {
	var all []string
	for _, r := range results {
		if r.outcome == o {
			all = append(all, r.name)
		}
	}
	return all
}

func failure(results []result) error {
	if failures := len(names(results, failed)); failures > 0 {
		return fmt.Errorf("%d of %d specs failed", failures, len(results))
	}
	if len(names(results, passed)) == 0 {
		return errors.New("no spec ran")
	}
	return nil
}

// summarize lists what was skipped and what failed, then counts by SIG.
func summarize(results []result) string {
	sig := regexp.MustCompile(`sig-[a-z-]+`)
	counts, lists := map[string][3]int{}, map[outcome]string{}
	var total [3]int
	for _, r := range slices.SortedFunc(slices.Values(results), func(a, b result) int { return cmp.Compare(a.name, b.name) }) {
		owner := cmp.Or(sig.FindString(r.name), "other")
		row := counts[owner]
		row[r.outcome]++
		total[r.outcome]++
		counts[owner] = row
		lists[r.outcome] += fmt.Sprintf("  %s\n      %.200s\n", r.name, strings.Join(strings.Fields(r.message), " "))
		if r.outcome == failed {
			lists[failed] += "      see " + r.file + "\n"
		}
	}
	text := ""
	if total[skipped] > 0 {
		text += "Skipped:\n" + lists[skipped] + "\n"
	}
	if total[failed] > 0 {
		text += "Failed:\n" + lists[failed] + "\n"
	}
	row := func(name string, n [3]int) string {
		return fmt.Sprintf("%-22s %7d %7d %7d\n", name, n[passed], n[failed], n[skipped])
	}
	text += fmt.Sprintf("%-22s %7s %7s %7s\n", "SIG", "passed", "failed", "skipped")
	for _, owner := range slices.Sorted(maps.Keys(counts)) {
		text += row(owner, counts[owner])
	}
	return text + row("total", total)
}
