// Loopcsi runs the CSI driver of package loop.
package main

import (
	"context"
	"flag"
	"log"
	"os/signal"
	"syscall"

	"keelson/test/harness/csi/loop"
)

func main() {
	var d loop.Driver
	flag.StringVar((*string)(&d.Store), "store", "", "the `folder` that all instances share")
	flag.StringVar(&d.Node, "node", "", "this node's `ID`")
	flag.StringVar(&d.Socket, "socket", "", "the `path` to serve on")
	flag.StringVar(&d.Registry, "registry", "", "the node agent's plugins_registry `folder`, to register there")
	flag.Parse()
	if d.Store == "" || d.Node == "" || d.Socket == "" {
		log.Fatal("want -store, -node and -socket")
	}
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGINT, syscall.SIGTERM)
	err := d.Run(ctx)
	stop()
	if err != nil {
		log.Fatal(err)
	}
}
