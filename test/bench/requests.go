package main

import (
	"errors"
	"fmt"
	"io"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"time"

	"keelson/test/harness/lab"
)

func isLease(r lab.Request) bool { return r.Resource == "leases" }

func isWrite(r lab.Request) bool { return !slices.Contains([]string{"get", "list", "watch"}, r.Verb) }

// countRequests works out the figures about the API server from its record of a round.
func countRequests(requests []lab.Request, into *figures, pods int, resting span, lives ...span) error {
	var perPod, writesPerPod float64
	for _, r := range requests {
		if !isLease(r) && slices.ContainsFunc(lives, func(s span) bool { return s.has(r.Began) }) {
			perPod += 1 / float64(pods)
			if isWrite(r) {
				writesPerPod += 1 / float64(pods)
			}
		}
	}
	into.add(podRequests, perPod)
	into.add(podWrites, writesPerPod)

	// A count in a short span would depend on where its ends fall, so what comes round is taken by its period.
	var perMinute, open float64
	var renewals []time.Time
	for _, r := range requests {
		switch {
		case r.Verb == "watch":
			if !r.Began.Before(resting.to) || !r.Ended.IsZero() && r.Ended.Before(resting.to) {
				continue
			}
			uri, err := url.Parse(r.URI)
			if err != nil {
				return err
			}
			seconds, err := strconv.Atoi(uri.Query().Get("timeoutSeconds"))
			if err != nil {
				return fmt.Errorf("the watch %s names no timeout: %w", r.URI, err)
			}
			open++
			perMinute += 60 / float64(seconds)
		case !resting.has(r.Began):
		case isLease(r):
			renewals = append(renewals, r.Began)
		default:
			perMinute += 1 / resting.to.Sub(resting.from).Minutes()
		}
	}
	if len(renewals) < 2 {
		return errors.New("the idle node did not renew its lease twice")
	}
	into.add(idleRequests, perMinute+float64(len(renewals)-1)/renewals[len(renewals)-1].Sub(renewals[0]).Minutes())
	into.add(watches, open)
	return nil
}

// printClusterLoad scales the figures about the API server to the largest cluster that Kubernetes supports.
func printClusterLoad(out io.Writer, all results, pods int) error {
	const nodes, churn = 5000, 100
	// No span at rest is long enough to see these: each token is renewed after 48 minutes, and the Node reported after 5.
	rarer := float64(pods)/(48*60) + 1.0/(5*60)
	rows := []string{
		fmt.Sprintf("\n| %d nodes of %d pods | Open watches | Requests a second, idle | With %d pods a second replaced | Writes among those added |", nodes, pods, churn),
		"|---|---|---|---|---|",
	}
	for _, name := range candidates() {
		if idle, measured := all.value(name, idleRequests, median); measured {
			of := func(f figure) float64 {
				value, _ := all.value(name, f, median) // they are measured together
				return value
			}
			idle = nodes * (idle/60 + rarer)
			rows = append(rows, fmt.Sprintf("| %s | %.0f | %.0f | %.0f | %.0f |", title(name), nodes*of(watches), idle, idle+churn*of(podRequests), churn*of(podWrites)))
		}
	}
	_, err := fmt.Fprintln(out, strings.Join(rows, "\n"))
	return err
}
