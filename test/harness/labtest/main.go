// Package labtest is what the packages of lab tests share: a cluster for the package,
// and a namespace for each test.
package labtest

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"testing"

	"keelson/test/harness/lab"
	"keelson/test/harness/lab/sandbox"
	"keelson/test/harness/repo"
)

// Main is a package's TestMain. It starts a cluster, or uses the running one that
// KEELSON_TEST_LAB names, gives it to prepare, and runs the tests.
func Main(m *testing.M, options lab.Options, prepare func(*lab.Cluster) error) {
	// These tests mostly wait, so more of them than there are cores can run at once.
	err := flag.Set("test.parallel", "6")
	flag.Parse()
	if flag.Lookup("test.list").Value.String() != "" {
		os.Exit(m.Run())
	}
	if err = errors.Join(err, run(m, options, prepare)); err != nil {
		fmt.Fprintln(os.Stderr, "lab tests:", err)
		os.Exit(1)
	}
}

// Program returns the path of bin/keelson, which is the same on the nodes.
func Program() (string, error) {
	path, err := repo.Path("bin/keelson")
	if err != nil {
		return "", err
	}
	if _, err := os.Stat(path); err != nil {
		return "", fmt.Errorf("run \"make build\" first: %w", err)
	}
	return path, nil
}

func run(m *testing.M, options lab.Options, prepare func(*lab.Cluster) error) (err error) {
	_, err = Program()
	if err := errors.Join(err, sandbox.Check()); err != nil {
		return err
	}
	var cluster *lab.Cluster
	if name := os.Getenv("KEELSON_TEST_LAB"); name != "" {
		if cluster, err = lab.Attach(name); err != nil {
			return err
		}
		if len(cluster.Nodes) != len(options.Nodes) {
			return fmt.Errorf("lab %q has %d nodes, want %d", name, len(cluster.Nodes), len(options.Nodes))
		}
	} else {
		options.Name += fmt.Sprint("-", os.Getpid())
		if cluster, err = lab.Up(context.Background(), options); err != nil {
			return err
		}
		defer func() { err = errors.Join(err, cluster.Down()) }()
	}
	if err = prepare(cluster); err == nil && m.Run() == 0 {
		return nil
	}
	logs, noFolder := os.MkdirTemp("", "keelson-test-logs-")
	if noFolder != nil {
		return errors.Join(err, noFolder)
	}
	return errors.Join(err, fmt.Errorf("some failed; the cluster's logs are in %s", logs), cluster.SaveLogs(logs))
}
