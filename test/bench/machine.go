package main

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"strconv"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"keelson/test/lab"
)

// procField returns the first value of a name in a file of "name: value" lines, or "".
func procField(file, name string) (string, error) {
	text, err := os.ReadFile(file)
	for line := range strings.Lines(string(text)) {
		if key, value, _ := strings.Cut(line, ":"); strings.TrimSpace(key) == name {
			return strings.TrimSpace(value), nil
		}
	}
	return "", err
}

// readMemory adds a sample of the resident memory of all the agent's processes.
func (b *bench) readMemory(ctx context.Context, into *[]float64) error {
	if err := sleep(ctx, rest); err != nil {
		return err
	}
	pids, expected := b.node.PIDs(), 1
	if b.node.Agent().Kind == lab.Stock {
		expected = 2
	}
	if len(pids) != expected {
		return fmt.Errorf("%d of its %d processes run", len(pids), expected)
	}
	var total float64
	for _, pid := range pids {
		field, readErr := procField(fmt.Sprintf("/proc/%d/status", pid), "VmRSS")
		kib, err := strconv.ParseFloat(strings.TrimSuffix(field, " kB"), 64)
		if err := cmp.Or(readErr, err); err != nil {
			return fmt.Errorf("read the memory of process %d: %w", pid, err)
		}
		total += kib / 1024
	}
	*into = append(*into, total)
	return nil
}

// setting describes the hardware and the software that the figures belong to.
func (b *bench) setting(ctx context.Context) (string, error) {
	model, readErr := procField("/proc/cpuinfo", "model name")
	node, err := b.cluster.Client.CoreV1().Nodes().Get(ctx, b.node.Name, metav1.GetOptions{})
	if err := cmp.Or(readErr, err); err != nil {
		return "", err
	}
	info, capacity := node.Status.NodeInfo, node.Status.Capacity
	return fmt.Sprintf("Machine: %s cores of %s, %.1f GiB, Linux %s, shared with the control plane.\n"+
		"Stock is kubelet and kube-proxy %s. Both agents: %s, iptables mode, %d API requests a second, %d turns each.",
		capacity.Cpu(), cmp.Or(model, info.Architecture), float64(capacity.Memory().Value())/(1<<30), info.KernelVersion,
		b.cluster.Cache.Version, info.ContainerRuntimeVersion, b.qps, b.rounds), nil
}
