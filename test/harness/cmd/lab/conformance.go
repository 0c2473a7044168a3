package main

import (
	"context"
	"flag"
	"fmt"
	"os"

	"keelson/test/harness/lab"
	"keelson/test/suites/conformance"
)

func runConformance(ctx context.Context, cluster lab.Options, args []string) error {
	o := conformance.Options{Version: cluster.Version, Runtime: cluster.Runtime, Gates: cluster.Gates, Out: os.Stdout}
	flags := flag.NewFlagSet("lab conformance", flag.ExitOnError)
	flags.StringVar(&o.Suite, "suite", "conformance", "conformance, pods, network, netpol, storage, devices, quick or all of test/e2e; or node, which is test/e2e_node")
	flags.StringVar(&o.Focus, "focus", "", "run only the suite's specs that match this `regexp`")
	flags.StringVar(&o.Skip, "skip", "", "leave out the specs that match this `regexp`")
	flags.StringVar(&o.Rerun, "rerun", "", "run only the failures in this results `folder`, or in the agent's \"last\"")
	flags.BoolVar(&o.Known, "known", false, "also run the specs that stock is known to fail")
	flags.StringVar((*string)(&o.Agent), "agent", string(lab.Keelson), "keelson or stock")
	flags.StringVar(&o.Mode, "mode", "", "the proxy's `mode`, if not iptables")
	flags.StringVar(&o.On, "on", "", "use this running `instance`, and leave it running")
	flags.IntVar(&o.Jobs, "jobs", 12, "specs at a time")
	if err := flags.Parse(args); err != nil {
		return err
	}
	if flags.NArg() > 0 {
		return fmt.Errorf("conformance takes only flags, not %q", flags.Arg(0))
	}
	return conformance.Run(ctx, o)
}
