// Package takeover owns `keelson doctor`, `install` and `uninstall`, which switch a running node from the stock kubelet
// and kube-proxy to Keelson, and back.
package takeover

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"path/filepath"
	"syscall"
	"time"

	"github.com/spf13/pflag"

	"keelson/cmd/keelson/internal/lock"
	"keelson/cmd/keelson/internal/subcommand"
)

const commandLock = "/run/keelson-install.lock"

type options struct {
	output, adminConfig, daemonSet, proxyMode string
	installing, noProxy, dryRun, force        bool
	timeout                                   time.Duration
	// kubeletArgs, if not nil, are checked instead of the flags of the node's kubelet.
	kubeletArgs []string
}

// parse reads a command's flags. It reports done if they are wrong, or it has printed the help.
func parse(command string, args []string, out io.Writer) (o options, done bool, err error) {
	flags := subcommand.NewFlagSet(command)
	if command == "doctor" {
		flags.StringVarP(&o.output, "output", "o", "text", "text or json")
	} else {
		flags.BoolVar(&o.dryRun, "dry-run", false, "print the steps, and change nothing")
		flags.DurationVar(&o.timeout, "timeout", 2*time.Minute, "the limit of each wait")
	}
	if command != "uninstall" {
		flags.StringVar(&o.adminConfig, "admin-kubeconfig", "", "credentials for the changes to the cluster, which are otherwise printed")
		flags.StringVar(&o.daemonSet, "kube-proxy-daemonset", "kube-proxy", "its name in kube-system")
		flags.StringVar(&o.proxyMode, "proxy-mode", "", "the proxy half's mode, if not kube-proxy's")
		flags.BoolVar(&o.noProxy, "no-proxy", false, "replace the kubelet alone")
	}
	if o.installing = command == "install"; o.installing {
		flags.BoolVar(&o.force, "force", false, "go on despite the doctor's failures")
	}
	switch err := flags.Parse(args); {
	case errors.Is(err, pflag.ErrHelp):
		_, err = fmt.Fprintf(out, "Usage: keelson %s\n\n%s", map[string]string{
			"doctor":    "doctor [flags] [-- KUBELET FLAGS]\n\nCheck whether this node can switch to Keelson. It changes nothing, and exits with 1 if that is not safe.",
			"install":   "install [flags]\n\nSwitch this node to Keelson, with its pods running. It goes back by itself if Keelson is not healthy.",
			"uninstall": "uninstall [flags]\n\nGive this node back to the stock kubelet and kube-proxy, with its pods running.",
		}[command], flags.FlagUsages())
		return o, true, err
	case err != nil:
		return o, true, err
	case command == "doctor" && flags.ArgsLenAtDash() == 0 && flags.NArg() > 0:
		o.kubeletArgs = flags.Args()
	case flags.NArg() > 0:
		return o, true, fmt.Errorf("unexpected argument %q", flags.Arg(0))
	}
	switch {
	case command == "doctor" && o.output != "text" && o.output != "json":
		err = fmt.Errorf("--output: got %q, want text or json", o.output)
	case command != "doctor" && o.timeout < 10*time.Second:
		err = fmt.Errorf("--timeout: got %s, want at least 10s", o.timeout)
	case o.noProxy && o.proxyMode != "":
		err = errors.New("--no-proxy and --proxy-mode exclude each other")
	case o.adminConfig != "":
		o.adminConfig, err = filepath.Abs(o.adminConfig) // the checks change the working folder
	}
	return o, err != nil, err
}

// Main runs doctor, install or uninstall.
func Main(ctx context.Context, command string, args []string, out io.Writer) error {
	o, done, err := parse(command, args, out)
	if done {
		return err
	}
	if os.Geteuid() != 0 {
		return fmt.Errorf("%s needs root, to read the kubelet's files and sockets", command)
	}
	h, err := realHost()
	if err != nil {
		return err
	}
	if command != "doctor" && !o.dryRun {
		// A lost SSH connection must not leave the node half switched.
		signal.Ignore(syscall.SIGHUP, syscall.SIGPIPE)
		release, err := lock.File(commandLock)
		if err != nil {
			return fmt.Errorf("is another install or uninstall under way? %w", err)
		}
		defer release()
	}
	if command == "uninstall" {
		return uninstall(ctx, h, o, out)
	}
	s := runChecks(ctx, h, o)
	if err := s.write(out, o.output); err != nil {
		return err
	}
	if !s.Safe && !o.force {
		return errors.New("it is not safe to switch this node; nothing was changed")
	}
	if command == "doctor" {
		return nil
	}
	return s.install(ctx, out)
}
