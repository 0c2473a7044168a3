//go:build ignore

// This stands in for the hostpathplugin image in upstream's CSI mock specs. It is built in a module that
// requires k8s.io/kubernetes. It serves upstream's mock driver, or with -proxy-endpoint relays its
// socket to the same driver inside the e2e binary.
package main

import (
	"context"
	"encoding/json"
	"flag"
	"fmt"
	"io"
	"log"
	"net"
	"os"
	"strings"
	"sync"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc"
	"k8s.io/kubernetes/test/e2e/storage/drivers/csi-test/mock/service"
)

func main() {
	var config service.Config
	flag.StringVar(&config.DriverName, "drivername", "", "the driver's name")
	flag.Int64Var(&config.AttachLimit, "attach-limit", 0, "the most volumes on a node")
	flag.BoolVar(&config.EnableTopology, "enable-topology", false, "report a topology")
	flag.BoolVar(&config.NodeExpansionRequired, "node-expand-required", false, "expand on the node too")
	attach := flag.Bool("enable-attach", false, "need ControllerPublishVolume")
	endpoint := flag.String("endpoint", "", "the socket to serve")
	proxy := flag.String("proxy-endpoint", "", "the tcp:// address to which the real driver connects")
	for _, name := range []string{"v", "nodeid", "statedir"} {
		flag.String(name, "", "ignored")
	}
	flag.Parse()
	config.DisableAttach = !*attach

	_ = os.Remove(*endpoint) // left by the container before
	listener, err := net.Listen("unix", *endpoint)
	if err != nil {
		log.Fatal(err)
	}
	if *proxy != "" {
		log.Fatal(relay(listener, strings.TrimPrefix(*proxy, "tcp://")))
	}
	server, mock := grpc.NewServer(grpc.ChainUnaryInterceptor(record, serveInline, supplyDevice)), service.New(config)
	csi.RegisterIdentityServer(server, mock)
	csi.RegisterControllerServer(server, mock)
	csi.RegisterNodeServer(server, mock)
	log.Fatal(server.Serve(listener))
}

// record prints a call as the specs parse it from the container's log.
func record(ctx context.Context, request any, info *grpc.UnaryServerInfo, handle grpc.UnaryHandler) (any, error) {
	reply, err := handle(ctx, request)
	call := map[string]any{"Method": info.FullMethod, "Request": request}
	if err != nil {
		call["Error"] = err.Error()
	}
	text, _ := json.Marshal(call) // messages are plain data
	fmt.Printf("gRPCCall: %s\n", text)
	return reply, err
}

// inline has the IDs of the inline volumes that are published.
var inline sync.Map

// serveInline makes each inline volume an empty folder. The mock driver of 1.37 panics on one.
func serveInline(ctx context.Context, request any, _ *grpc.UnaryServerInfo, handle grpc.UnaryHandler) (any, error) {
	switch r := request.(type) {
	case *csi.NodePublishVolumeRequest:
		if r.VolumeContext["csi.storage.k8s.io/ephemeral"] == "true" {
			inline.Store(r.VolumeId, true)
			return &csi.NodePublishVolumeResponse{}, os.MkdirAll(r.TargetPath, 0o755)
		}
	case *csi.NodeUnpublishVolumeRequest:
		if _, published := inline.LoadAndDelete(r.VolumeId); published {
			return &csi.NodeUnpublishVolumeResponse{}, os.RemoveAll(r.TargetPath)
		}
	}
	return handle(ctx, request)
}

// supplyDevice lets a volume be mounted without a publish context, which the mock driver demands and the hostpath driver
// does not. A node has none to give once a CSIDriver stops requiring attachment.
func supplyDevice(ctx context.Context, request any, _ *grpc.UnaryServerInfo, handle grpc.UnaryHandler) (any, error) {
	device := map[string]string{"device": "/dev/mock"}
	if r, ok := request.(*csi.NodeStageVolumeRequest); ok && len(r.PublishContext) == 0 {
		r.PublishContext = device
	} else if r, ok := request.(*csi.NodePublishVolumeRequest); ok && len(r.PublishContext) == 0 {
		r.PublishContext = device
	}
	return handle(ctx, request)
}

// relay pairs each client with one of the connections that the driver opens in advance.
func relay(clients net.Listener, address string) error {
	drivers, err := net.Listen("tcp", address)
	if err != nil {
		return err
	}
	for {
		client, err := clients.Accept()
		if err != nil {
			return err
		}
		driver, err := drivers.Accept()
		for ; err == nil && abandoned(driver.(*net.TCPConn)); driver, err = drivers.Accept() {
			_ = driver.Close()
		}
		if err != nil {
			return err
		}
		go pipe(client, driver)
		go pipe(driver, client)
	}
}

// abandoned reports whether the driver has stopped waiting for a client on this connection.
func abandoned(conn *net.TCPConn) bool {
	raw, err := conn.SyscallConn()
	if err != nil {
		return true
	}
	var events int
	_ = raw.Control(func(fd uintptr) {
		events, _ = unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLRDHUP}}, 0)
	})
	return events > 0
}

func pipe(to, from net.Conn) {
	_, _ = io.Copy(to, from)
	_, _ = to.Close(), from.Close()
}
