// Services measures Keelson's proxy modes beside stock kube-proxy's, in a lab of its own.
//
// Each proxy runs alone, in turn, on one node. A client in a pod's network on that node calls
// Services of five endpoints each. The endpoints are all on a second node, where each has an
// address of its own and answers with it, so that every reply is checked against its Service.
//
//	go run ./bench/services [-sizes 100,1000,10000] [-modes nftables,stock-nftables] [-limit 5m]
//
// It fails if a measurement does. A target that is missed is reported, and is no failure.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"
)

const (
	// Beyond this, one iptables-restore has taken minutes and endangered the machine.
	mostForIPTables = 2000
	mostServices    = 20_000
)

// A proxy is one program in one mode, such as "ebpf" or "stock-iptables".
type proxy string

// proxies has the slowest last, so that it holds up no other's figures.
func proxies() []proxy {
	return []proxy{"iptables", "nftables", "ebpf", "stock-iptables", "stock-nftables"}
}

func (p proxy) mode() string  { return strings.TrimPrefix(string(p), "stock-") }
func (p proxy) isStock() bool { return p.mode() != string(p) }

type options struct {
	sizes   []int
	proxies []proxy
	limit   time.Duration
}

func main() {
	var err error
	if len(os.Args) == 2 && os.Args[1] == clientCommand {
		err = runClient(os.Stdin, os.Stdout)
	} else {
		ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGINT, syscall.SIGTERM)
		err = run(ctx, parseFlags())
		stop()
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "Service benchmark:", err)
		os.Exit(1)
	}
}

func parseFlags() options {
	o := options{sizes: []int{100, 1000, 10_000}, proxies: proxies()}
	flag.Func("sizes", "numbers of Services, with commas (default 100,1000,10000)", func(list string) error {
		o.sizes = nil
		for text := range strings.SplitSeq(list, ",") {
			size, err := strconv.Atoi(text)
			if err != nil || size < 1 || size > mostServices {
				return fmt.Errorf("want numbers from 1 to %d", mostServices)
			}
			o.sizes = append(o.sizes, size)
		}
		slices.Sort(o.sizes)
		return nil
	})
	flag.Func("modes", fmt.Sprint("proxies, with commas, from ", proxies(), " (default all)"), func(list string) error {
		o.proxies = nil
		for name := range strings.SplitSeq(list, ",") {
			if !slices.Contains(proxies(), proxy(name)) {
				return fmt.Errorf("%q is none of %v", name, proxies())
			}
			o.proxies = append(o.proxies, proxy(name))
		}
		return nil
	})
	flag.DurationVar(&o.limit, "limit", 5*time.Minute, "the longest that any one step may take")
	flag.Parse()
	return o
}

func run(ctx context.Context, o options) (err error) {
	r, err := newRig(ctx, o.limit)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, r.close(err != nil)) }()
	all := results{}
	var failures []error
	for _, size := range o.sizes {
		start := time.Now()
		if err := r.step(ctx, "create Services", func(ctx context.Context) error { return r.services.grow(ctx, size) }); err != nil {
			return errors.Join(append(failures, err)...)
		}
		fmt.Printf("\n%d Services of %d endpoints (created in %v)\n%s\n", size, endpointsEach, time.Since(start).Round(time.Second), heading())
		all[size] = map[proxy]result{}
		for _, p := range o.proxies {
			if p.mode() == "iptables" && size > mostForIPTables {
				continue
			}
			got, err := r.measure(ctx, p)
			if ctx.Err() != nil {
				return ctx.Err()
			}
			all[size][p] = got
			fmt.Println(got.row(p))
			if err != nil {
				fmt.Println("  not finished:", err)
			}
			// That stock is too slow to finish is a finding.
			if err != nil && (!p.isStock() || !errors.Is(err, context.DeadlineExceeded)) {
				failures = append(failures, fmt.Errorf("%s at %d Services: %w", p, size, err))
			}
		}
		fmt.Print("\n", all.comparison(size))
	}
	return errors.Join(failures...)
}
