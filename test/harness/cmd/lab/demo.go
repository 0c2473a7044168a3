package main

import (
	"context"
	_ "embed"
	"errors"
	"fmt"
	"slices"
	"strings"

	"keelson/test/harness/lab"
	"keelson/test/harness/repo"
)

//go:embed demo.yaml
var demoManifest string

//go:embed demo-policy.yaml
var demoPolicy string

const call = "exec client -- curl -sSf --max-time 3 --retry 10 --retry-delay 1 --retry-all-errors http://web.default.svc.cluster.local"

// demo leaves a cluster running, in which a pod on node2 has called a Service whose pods are on node1.
func demo(ctx context.Context, o lab.Options, agents []string) error {
	o.Bridge = !slices.Contains(agents, string(lab.Stock))
	c, err := up(ctx, o, agents)
	if err != nil {
		return err
	}
	if err = callService(ctx, c); err == nil && o.Bridge {
		err = showPolicy(ctx, c)
	}
	if err != nil {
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
	return kubectl(ctx, c,
		"rollout status deployment/web --timeout=3m",
		"wait --for=condition=Ready pod/client --timeout=3m",
		"get nodes",
		"get pods -o wide",
		call)
}

func showPolicy(ctx context.Context, c *lab.Cluster) error {
	fmt.Println("\nApplying a NetworkPolicy that lets only pods with the label role=frontend reach those replicas")
	if err := c.Apply(ctx, demoPolicy); err != nil {
		return err
	}
	// The policy takes a moment to reach the node. 28 is curl's code for a timeout.
	const untilDenied = `for try in $(seq 50); do curl -sSf --max-time 2 -o /dev/null http://web 2>&1; [ $? = 28 ] && exit; sleep 0.2; done; exit 1`
	out, err := c.Kubectl(ctx, "exec", "client", "--", "sh", "-c", untilDenied)
	if err != nil {
		return fmt.Errorf("the policy does not stop the client: %w", err)
	}
	fmt.Printf("\n$ kubectl exec client -- curl -sSf --max-time 2 http://web\n%s\n", strings.TrimSpace(out))
	server, err := c.Kubectl(ctx, "get", "pods", "-l", "app=web", "-o", "jsonpath={.items[0].metadata.name}")
	if err != nil {
		return err
	}
	program, err := repo.Path("bin/keelson")
	if err != nil {
		return err
	}
	if out, err = c.Nodes[0].Run(ctx, program, "why", "client", "--to", server, "--port", "8080"); err != nil {
		return err
	}
	fmt.Printf("\n$ keelson why client --to %s --port 8080\n%s\n", server, strings.TrimSpace(out))
	return kubectl(ctx, c, "label pod client role=frontend", call)
}

// kubectl prints each command line, and its output.
func kubectl(ctx context.Context, c *lab.Cluster, lines ...string) error {
	for _, line := range lines {
		fmt.Printf("\n$ kubectl %s\n", line)
		out, err := c.Kubectl(ctx, strings.Fields(line)...)
		if err != nil {
			return err
		}
		fmt.Println(strings.TrimSpace(out))
	}
	return nil
}
