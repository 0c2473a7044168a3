package usage

import (
	"errors"
	"maps"
	"slices"
	"strings"
	"testing"
	"time"

	"keelson/test/harness/labtest"
)

// known is what the steady workload is built to use.
func known() map[string]float64 {
	return map[string]float64{
		"summary: pod's memory": inMemory, "summary: memory": inMemory, "resource: memory": inMemory, "cadvisor: memory": inMemory,
		"summary: memory left": 512*mebi - inMemory, "cadvisor: quota": cores * 100_000,
		"summary: sent": sentOver, "cadvisor: sent": sentOver,
		"summary: layer": inLayer, "summary: log": inLog, "summary: volume scratch": inVolume, "summary: volume memory": inMemory,
	}
}

func TestFiguresMatchAKnownWorkloadAndGoWithIt(t *testing.T) {
	f, node := begin(t), cluster.Nodes[0]
	f.startSteady(node)
	f.Eventually("the figures of the workload", func() (err error) {
		time.Sleep(time.Second)
		got := f.figures(node)
		for name, want := range known() {
			err = errors.Join(err, near(name, got[name], want))
		}
		app := []string{"namespace", f.NS, "container", "app"}
		return errors.Join(err,
			labtest.Want(got["metrics: claim's size"] > 0, "the claim has no size"),
			labtest.Want(f.scrape(node, "metrics/cadvisor").find("container_cpu_cfs_throttled_periods_total", app...).value > 0, "no throttling is shown"),
			labtest.Want(f.scrape(node, "metrics/probes").find("prober_probe_total", append(app, "result", "successful")...).value > 0, "no probe is counted"))
	})

	f.Delete(node.Name, 1)
	f.AwaitGone(node.Name)
	f.Eventually("the pod's series to go", func() (err error) {
		for _, route := range []string{"stats/summary", "metrics", "metrics/resource", "metrics/cadvisor", "metrics/probes"} {
			err = errors.Join(err, labtest.Want(!strings.Contains(string(f.get(node, route)), `"`+f.NS+`"`), "%s still names it", route))
		}
		return err
	})
}

func TestStockAndKeelsonAgree(t *testing.T) {
	if testing.Short() {
		t.Skip("needs a stock node")
	}
	f, keelson, stock := begin(t), cluster.Nodes[0], cluster.Nodes[1]
	f.startSteady(keelson, stock)

	var ours, theirs map[string]float64
	f.Eventually("Keelson's figures to be stock's", func() (err error) {
		time.Sleep(2 * time.Second)
		ours, theirs = f.figures(keelson), f.figures(stock)
		for _, name := range append(slices.Collect(maps.Keys(known())), "summary: ephemeral storage", "node: file system", "metrics: claim's size") {
			err = errors.Join(err, near(name, ours[name], theirs[name]))
		}
		return err
	})
	f.Eventually("Keelson's CPU figure to be stock's", func() error {
		ours["cores"], theirs["cores"] = f.cpu(keelson), f.cpu(stock)
		return errors.Join(near("Keelson's", ours["cores"], theirs["cores"]), near("stock's", theirs["cores"], cores))
	})
	for _, name := range slices.Sorted(maps.Keys(ours)) {
		t.Logf("%-45s Keelson %-12.6g stock %.6g", name, ours[name], theirs[name])
	}

	f.compareMetrics(keelson, stock)
}
