package main

import (
	"context"
	_ "embed"
	"errors"
	"fmt"
	"strings"

	"keelson/test/harness/lab"
)

//go:embed demo.yaml
var demoManifest string

// demo leaves a cluster running, in which a pod on node2 has called a Service whose pods are on node1.
func demo(ctx context.Context, o lab.Options, agents []string) error {
	c, err := up(ctx, o, agents)
	if err != nil {
		return err
	}
	if err := callService(ctx, c); err != nil {
		return errors.Join(err, c.Down())
	}
	c.Detach()
	command, stop := "bin/lab", "make stop"
	if c.Name != lab.DefaultName {
		command += " -name " + c.Name
		stop = command + " down"
	}
	fmt.Printf("\nThe cluster is running.\n  Use kubectl:  %s kubectl get pods\n  Enter a node: %[1]s on 1 bash\n  Stop it:      %s\n", command, stop)
	return nil
}

func callService(ctx context.Context, c *lab.Cluster) error {
	fmt.Println("Deploying three replicas on node1 behind the Service \"web\", and a client on node2")
	if err := c.Apply(ctx, demoManifest); err != nil {
		return err
	}
	for _, line := range []string{
		"rollout status deployment/web --timeout=3m",
		"wait --for=condition=Ready pod/client --timeout=3m",
		"get nodes",
		"get pods -o wide",
		"exec client -- curl -sSf --max-time 3 --retry 10 --retry-delay 1 --retry-all-errors http://web.default.svc.cluster.local",
	} {
		fmt.Printf("\n$ kubectl %s\n", line)
		out, err := c.Kubectl(ctx, strings.Fields(line)...)
		if err != nil {
			return err
		}
		fmt.Println(strings.TrimSpace(out))
	}
	return nil
}
