// Csi-attacher stands in for the external-attacher sidecar in upstream's CSI mock specs.
package main

import (
	"context"
	"flag"
	"log"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"

	"keelson/test/harness/csi/attach"
)

func main() {
	socket := flag.String("csi-address", "", "the driver's socket")
	flag.Int("v", 0, "ignored")
	flag.String("feature-gates", "", "ignored")
	flag.Parse()
	if err := run(context.Background(), *socket); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context, socket string) error {
	config, err := rest.InClusterConfig()
	if err != nil {
		return err
	}
	client, err := kubernetes.NewForConfig(config)
	if err != nil {
		return err
	}
	conn, err := attach.Dial(socket)
	if err != nil {
		return err
	}
	info, err := csi.NewIdentityClient(conn).GetPluginInfo(ctx, &csi.GetPluginInfoRequest{}, grpc.WaitForReady(true))
	if err != nil {
		return err
	}
	attach.Attacher{Client: client, Driver: info.Name, Controller: csi.NewControllerClient(conn)}.Run(ctx)
	return nil
}
