package main

import (
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"time"

	"keelson/test/harness/lab/registry"
	"keelson/test/harness/lab/sandbox"
)

// hub holds the hub's network namespace. It reports on descriptor 3 when the registry listens.
func hub(dir string, stores []string) error {
	if err := os.WriteFile("/proc/sys/net/ipv4/ip_forward", []byte("0"), 0); err != nil {
		return err
	}
	client, err := adminClient(filepath.Join(dir, "pki"))
	if err != nil {
		return err
	}
	listener, err := net.Listen("tcp4", fmt.Sprintf(":%d", sandbox.RegistryPort))
	if err != nil {
		return err
	}
	report := os.NewFile(3, "report")
	if _, err := report.WriteString("ready"); err != nil {
		return err
	}
	if err := report.Close(); err != nil {
		return err
	}
	go func() {
		for ; ; time.Sleep(250 * time.Millisecond) {
			slog.Info("watching nodes again", "cause", assignPodRanges(client))
		}
	}()
	server := http.Server{Handler: registry.Handler(stores...), ReadHeaderTimeout: time.Minute}
	return server.Serve(listener)
}

func adminClient(pki string) (*http.Client, error) {
	cert, err := tls.LoadX509KeyPair(filepath.Join(pki, "admin.crt"), filepath.Join(pki, "admin.key"))
	if err != nil {
		return nil, err
	}
	ca, err := os.ReadFile(filepath.Join(pki, "ca.crt"))
	if err != nil {
		return nil, err
	}
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM(ca)
	config := &tls.Config{Certificates: []tls.Certificate{cert}, RootCAs: roots}
	return &http.Client{Transport: &http.Transport{TLSClientConfig: config, ResponseHeaderTimeout: time.Minute}}, nil
}

// assignPodRanges gives each lab node, once it has registered, the range that its routes and CNI
// config use. The controller manager would hand ranges out in order of arrival.
func assignPodRanges(client *http.Client) error {
	const nodes = sandbox.APIServer + "/api/v1/nodes"
	watch, err := client.Get(nodes + "?watch=true")
	if err != nil {
		return err
	}
	defer func() { _ = watch.Body.Close() }()
	for events := json.NewDecoder(watch.Body); ; {
		var event struct {
			Type   string
			Object struct {
				Metadata struct{ Name string }
				Spec     struct{ PodCIDR string }
			}
		}
		if err := events.Decode(&event); err != nil {
			return err
		}
		var number int
		name := event.Object.Metadata.Name
		if _, err := fmt.Sscanf(name, "node%d", &number); err != nil || number < 1 || number > sandbox.MaxNodes ||
			event.Type == "DELETED" || event.Object.Spec.PodCIDR != "" {
			continue
		}
		patch := fmt.Sprintf(`{"spec":{"podCIDR":%[1]q,"podCIDRs":[%[1]q]}}`, sandbox.PodCIDR(number))
		request, err := http.NewRequest(http.MethodPatch, nodes+"/"+name, strings.NewReader(patch))
		if err != nil {
			return err
		}
		request.Header.Set("Content-Type", "application/merge-patch+json")
		response, err := client.Do(request)
		if err != nil {
			return err
		}
		_ = response.Body.Close()
		if response.StatusCode != http.StatusOK {
			return fmt.Errorf("set the pod range of %s: %s", name, response.Status)
		}
	}
}
