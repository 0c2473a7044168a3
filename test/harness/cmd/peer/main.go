// Peer is the program in the pods of the Service tests. It uses port 8080.
//
//	peer serve               answer TCP and UDP requests with the pod's name
//	peer drain               the same, but outlast SIGTERM until requests have stopped coming
//	peer load ADDRESS KIND…  send streams of requests, and report their tallies over HTTP
package main

import (
	"context"
	"encoding/json"
	"fmt"
	"net"
	"net/http"
	"os"
	"os/signal"
	"syscall"
	"time"

	"keelson/test/harness/traffic"
)

const port = 8080

func main() {
	if err := run(os.Args[1:]); err != nil {
		fmt.Fprintln(os.Stderr, "peer:", err)
		os.Exit(1)
	}
}

func run(args []string) error {
	switch {
	case len(args) == 1 && args[0] == "serve":
		return serve(0)
	case len(args) == 1 && args[0] == "drain":
		return serve(3 * time.Second)
	case len(args) > 2 && args[0] == "load":
		return load(args[1], args[2:])
	}
	return fmt.Errorf("bad arguments %q", args)
}

// serve returns once it has had SIGTERM, and then no request for the quiet time.
func serve(quiet time.Duration) error {
	name, err := os.Hostname()
	if err != nil {
		return err
	}
	stop, failed, asked := make(chan os.Signal, 1), make(chan error), make(chan struct{}, 1)
	signal.Notify(stop, syscall.SIGTERM)
	go func() {
		failed <- traffic.Serve(port, name, func() {
			select {
			case asked <- struct{}{}:
			default:
			}
		})
	}()
	select {
	case err := <-failed:
		return err
	case <-stop:
	}
	for {
		select {
		case <-asked:
		case <-time.After(quiet):
			return nil
		}
	}
}

func load(address string, kinds []string) error {
	var l traffic.Load
	for _, kind := range kinds {
		l.Start(context.Background(), new(net.Dialer).DialContext, traffic.Kind(kind), address)
	}
	return http.ListenAndServe(fmt.Sprint(":", port), http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		_ = json.NewEncoder(w).Encode(l.Tallies()) // the reader sees a broken reply
	}))
}
